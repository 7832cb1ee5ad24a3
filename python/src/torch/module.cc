// The extension module `gangway._aten`: all of the package that links PyTorch. Its interface is
// described in gangway/_aten.pyi.
#include <Python.h>
// Python's header must come first.
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/object.h>

#include "../torch_objects.h"
#include "bridge/plugins/torch/carrier.h"
#include "intercept.h"
#include "values.h"

namespace gangway::python {
namespace {

using pytorch::CarrierOf;
using ImplPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

bool IsDenseOnHost(const c10::TensorImpl& impl) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kKeys({DispatchKey::CPU, DispatchKey::AutogradCPU,
                                       DispatchKey::AutocastCPU, DispatchKey::ADInplaceOrView});
  return (impl.key_set() | kKeys) == kKeys && impl.has_storage();
}

// What detach() gives for a dense tensor, without a call through the dispatcher.
c10::intrusive_ptr<c10::TensorImpl> Detached(const c10::TensorImpl& impl) {
  return impl.shallow_copy_and_detach(impl.version_counter(),
                                      /*allow_tensor_metadata_change=*/true);
}

c10::TensorImpl* BorrowPlain(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!IsDenseOnHost(impl) || c10::impl::TorchDispatchModeTLS::any_modes_set()) return nullptr;
  // The later dtypes of one byte include the narrow ones. A storage of no bytes may have been
  // freed.
  if ((impl.itemsize() == 1 && tensor.scalar_type() > c10::kBool) || impl.storage().nbytes() == 0)
    return nullptr;
  if (impl.autograd_meta() != nullptr && ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
                                          tensor._fw_grad(/*level=*/0).defined())) {
    return nullptr;
  }
  return &impl;
}

PyObject* Wrap(void* handle) {
  HANDLE_TH_ERRORS
  const at::Tensor& tensor = *static_cast<at::Tensor*>(handle);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return THPVariable_Wrap(IsDenseOnHost(impl) ? at::Tensor(Detached(impl)) : tensor.detach());
  END_HANDLE_TH_ERRORS
}

constinit TorchObjects objects = {
    .borrow_plain = BorrowPlain,
    .alias = [](c10::TensorImpl* tensor) { return Detached(*tensor).release(); },
    .release = [](c10::TensorImpl* tensor) { ImplPointer::reclaim(tensor); },
    .new_handle = [](c10::TensorImpl* tensor) -> void* {
      return new at::Tensor(ImplPointer::reclaim_copy(tensor));
    },
    .delete_handle = [](void* handle) { delete static_cast<at::Tensor*>(handle); },
    .wrap = Wrap,
    .unshare = [](void* handle) { static_cast<at::Tensor*>(handle)->storage().mutable_data(); },
};

PyObject* NewHandle(PyObject* /*module*/, PyObject* tensor) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(THPVariable_Check(tensor), "expected a torch.Tensor");
  return PyLong_FromVoidPtr(new at::Tensor(THPVariable_Unpack(tensor)));
  END_HANDLE_TH_ERRORS
}

PyObject* DeleteHandle(PyObject* /*module*/, PyObject* address) {
  objects.delete_handle(PyLong_AsVoidPtr(address));
  return PyErr_Occurred() == nullptr ? Py_NewRef(Py_None) : nullptr;
}

PyObject* WrapHandle(PyObject* /*module*/, PyObject* address) {
  void* handle = PyLong_AsVoidPtr(address);
  return handle != nullptr ? Wrap(handle) : nullptr;
}

PyObject* Carry(PyObject* /*module*/, PyObject* object) {
  HANDLE_TH_ERRORS
  if (pybind11::isinstance<torch::jit::Object>(object))
    return THPVariable_Wrap(CarrierOf(pybind11::cast<torch::jit::Object>(object)._ivalue()));
  if (!THPStream_Check(object)) return THPVariable_Wrap(CarrierOf(THPGenerator_Unwrap(object)));
  const auto& stream = *reinterpret_cast<THPStream*>(object);
  return THPVariable_Wrap(CarrierOf(
      c10::Stream::unpack3(stream.stream_id, static_cast<c10::DeviceIndex>(stream.device_index),
                           static_cast<c10::DeviceType>(stream.device_type))));
  END_HANDLE_TH_ERRORS
}

PyObject* EnableInterception(PyObject* /*module*/, PyObject* /*unused*/) {
  try {
    return PyUnicode_FromString(toString(RegisterInterception()));
  } catch (const c10::Error& error) {
    return PyErr_Format(PyExc_ImportError, "gangway.torch cannot intercept ATen ops: %s",
                        error.what_without_backtrace());
  }
}

PyObject* SetRuntime(PyObject* /*module*/, PyObject* capsule) {
  void* interception =
      capsule != Py_None ? PyCapsule_GetPointer(capsule, Interception::kCapsuleName) : nullptr;
  if (capsule != Py_None && interception == nullptr) return nullptr;
  InterceptThisThread(static_cast<Interception*>(interception));
  Py_RETURN_NONE;
}

PyObject* Objects(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyCapsule_New(&objects, TorchObjects::kCapsuleName, nullptr);
}

PyMethodDef methods[] = {
    {"carry", Carry, METH_O},          {"delete_handle", DeleteHandle, METH_O},
    {"new_handle", NewHandle, METH_O}, {"enable_interception", EnableInterception, METH_NOARGS},
    {"objects", Objects, METH_NOARGS}, {"set_runtime", SetRuntime, METH_O},
    {"wrap", WrapHandle, METH_O},      {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_aten", nullptr, -1, methods};

}  // namespace
}  // namespace gangway::python

PyMODINIT_FUNC PyInit__aten() { return PyModule_Create(&gangway::python::definition); }
