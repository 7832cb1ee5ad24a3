#include "tensor.h"

#include <cstddef>
#include <new>

namespace gangway::python {
namespace {

// CPython's own allocation is quicker than nanobind's, which indexes every instance.
struct TensorObject {
  PyObject base;
  PyObject* bridge;
  TensorHandle handle;
};

PyTypeObject* tensor_type = nullptr;  // gangway.Tensor

TensorObject& ObjectOf(nb::handle tensor) { return *reinterpret_cast<TensorObject*>(tensor.ptr()); }

nb::object Allocate(PyTypeObject* type, nb::handle bridge, TensorHandle handle) {
  nb::object tensor = Checked(PyType_GenericAlloc(type, 0));
  ObjectOf(tensor).bridge = bridge.inc_ref().ptr();
  new (&ObjectOf(tensor).handle) TensorHandle(std::move(handle));
  return tensor;
}

PyObject* New(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  const auto given = nb::borrow<nb::tuple>(arguments);
  if (given.size() != 2 || !nb::isinstance<Bridge>(given[0]) ||
      !nb::isinstance<TensorHandle>(given[1])) {
    return PyErr_Format(PyExc_TypeError, "make a gangway.Tensor with gangway.as_tensor()");
  }
  return ForCPython([&] { return Allocate(type, given[0], nb::cast<TensorHandle>(given[1])); });
}

void Delete(PyObject* tensor) {
  TensorObject& self = ObjectOf(tensor);
  self.handle.~TensorHandle();
  Py_DECREF(self.bridge);
  PyTypeObject* type = Py_TYPE(tensor);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(tensor);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

nb::object MakeBaseType() {
  static PyGetSetDef properties[] = {
      {"_bridge", [](PyObject* self, void*) { return Py_NewRef(ObjectOf(self).bridge); }},
      {"_handle",
       [](PyObject* self, void*) {
         return ForCPython([&] { return nb::cast(TensorHandle(ObjectOf(self).handle)); });
       }},
      {"_may_be_narrow",
       [](PyObject* self, void*) {
         return ForCPython([&] {
           return nb::bool_(HandleOf(self) == nullptr || BitWidth(AwaitDType(*HandleOf(self))) < 8);
         });
       }},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(New)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(Delete)},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"gangway._native.TensorBase", sizeof(TensorObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return Checked(PyType_FromSpec(&spec));
}

}  // namespace

nb::object MakeTensor(nb::handle bridge, TensorHandle handle) {
  return Allocate(tensor_type, bridge, std::move(handle));
}

const TensorHandle* HandleOf(nb::handle object) {
  return Py_TYPE(object.ptr()) == tensor_type ? &ObjectOf(object).handle : nullptr;
}

void BindTensor(nb::module_& module) {
  module.attr("TensorBase") = MakeBaseType();
  module.def("set_tensor_class", [](const nb::type_object& type) {
    tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  });
}

}  // namespace gangway::python
