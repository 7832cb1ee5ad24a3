// A plain PyTorch tensor is imported in two steps. The Tensor takes an alias of it at once, which
// fixes its shape and keeps its storage. The runtime adopts that when the handle is first needed.
#include "tensor.h"

#include <cstddef>
#include <new>

namespace gangway::python {
namespace {

// CPython's own allocation is quicker than nanobind's, which indexes every instance.
struct TensorObject {
  PyObject base;
  PyObject* bridge;
  c10::TensorImpl* unadopted;  // the alias, until it is adopted
  TensorHandle handle;         // from then on
};

PyTypeObject* tensor_type = nullptr;  // gangway.Tensor

TensorObject& ObjectOf(nb::handle tensor) { return *reinterpret_cast<TensorObject*>(tensor.ptr()); }
const Bridge& BridgeOf(nb::handle bridge) { return *nb::inst_ptr<Bridge>(bridge); }

// Its memory is zeroed. The caller gives it an alias or a handle, before anything can throw.
nb::object Allocate(PyTypeObject* type, nb::handle bridge) {
  nb::object tensor = nb::steal(type->tp_alloc(type, 0));
  if (!tensor.is_valid()) throw nb::python_error();
  ObjectOf(tensor).bridge = bridge.inc_ref().ptr();
  return tensor;
}

nb::object ImportPlain(nb::handle bridge, nb::handle object) {
  const TorchObjects* torch = BridgeOf(bridge).torch;
  c10::TensorImpl* borrowed = torch != nullptr ? torch->borrow_plain(object.ptr()) : nullptr;
  if (borrowed == nullptr) return nb::none();
  std::unique_ptr<c10::TensorImpl, decltype(torch->release)> alias(torch->alias(borrowed),
                                                                   torch->release);
  nb::object tensor = Allocate(tensor_type, bridge);
  ObjectOf(tensor).unadopted = alias.release();
  return tensor;
}

nb::object ExportPlain(const Bridge& bridge, nb::handle tensor) {
  if (bridge.torch == nullptr || !IsPlainTensor(tensor)) return nb::none();
  const TensorHandle& handle = HandleOf(tensor);
  if (!IsAtHand(handle)) return nb::none();
  const auto lend = [&]() -> absl::StatusOr<std::pair<AnyTensor, void*>> {
    GW_ASSIGN_OR_RETURN(AnyTensor converted, bridge.runtime->Get(handle, kTorch));
    GW_ASSIGN_OR_RETURN(void* borrowed, converted.As<LegacyTensor>()->Borrow());
    return std::pair(std::move(converted), borrowed);
  };
  const auto lent = WithoutGil(lend);
  if (!lent.ok()) return nb::none();
  nb::object result = nb::steal(bridge.torch->wrap(lent->second));
  if (!result.is_valid()) throw nb::python_error();
  IssueWarnings();
  return result;
}

// Runs the body of a function that CPython calls directly.
template <typename Function>
PyObject* ForCPython(Function function) noexcept {
  try {
    return function().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* New(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  const auto given = nb::borrow<nb::tuple>(arguments);
  if (given.size() != 2 || !nb::isinstance<Bridge>(given[0]) ||
      !nb::isinstance<TensorHandle>(given[1])) {
    return PyErr_Format(PyExc_TypeError, "make a gangway.Tensor with gangway.as_tensor()");
  }
  return ForCPython([&] {
    auto handle = nb::cast<TensorHandle>(given[1]);
    nb::object tensor = Allocate(type, given[0]);
    new (&ObjectOf(tensor).handle) TensorHandle(std::move(handle));
    return tensor;
  });
}

void Delete(PyObject* tensor) {
  TensorObject& self = ObjectOf(tensor);
  if (self.unadopted != nullptr) {
    BridgeOf(self.bridge).torch->release(self.unadopted);
  } else {
    self.handle.~TensorHandle();
  }
  Py_DECREF(self.bridge);
  PyTypeObject* type = Py_TYPE(tensor);
  type->tp_free(tensor);
  Py_DECREF(type);
}

nb::object MakeBaseType() {
  static PyGetSetDef properties[] = {
      {"_bridge", [](PyObject* self, void*) { return Py_NewRef(ObjectOf(self).bridge); }},
      {"_handle",
       [](PyObject* self, void*) {
         return ForCPython([&] { return nb::cast(TensorHandle(HandleOf(self))); });
       }},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(New)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(Delete)},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"gangway._native.TensorBase", sizeof(TensorObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type.is_valid()) throw nb::python_error();
  return type;
}

}  // namespace

nb::object MakeTensor(nb::handle bridge, TensorHandle handle) {
  nb::object tensor = Allocate(tensor_type, bridge);
  new (&ObjectOf(tensor).handle) TensorHandle(std::move(handle));
  return tensor;
}

bool IsPlainTensor(nb::handle object) { return Py_TYPE(object.ptr()) == tensor_type; }

const TensorHandle& HandleOf(nb::handle tensor) {
  TensorObject& self = ObjectOf(tensor);
  if (self.unadopted == nullptr) return self.handle;
  const Bridge& bridge = BridgeOf(self.bridge);
  TensorHandle adopted = bridge.AdoptPlain(self.unadopted);
  // That can drop a Python owner, and so let another thread get here first.
  if (self.unadopted != nullptr) {
    new (&self.handle) TensorHandle(std::move(adopted));
    bridge.torch->release(std::exchange(self.unadopted, nullptr));
  }
  return self.handle;
}

void BindTensor(nb::module_& module, nb::class_<Bridge>& bridge) {
  module.attr("TensorBase") = MakeBaseType();
  module.def("set_tensor_class", [](const nb::type_object& type) {
    tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  });
  // A method of CPython's own kind, which its interpreter calls with no detour.
  static PyMethodDef import_plain = {"import_plain",
                                     [](PyObject* self, PyObject* object) {
                                       return ForCPython([&] { return ImportPlain(self, object); });
                                     },
                                     METH_O};
  bridge.attr("import_plain") =
      nb::steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(bridge.ptr()), &import_plain));
  bridge.def("export_plain", ExportPlain, nb::arg().none());
}

}  // namespace gangway::python
