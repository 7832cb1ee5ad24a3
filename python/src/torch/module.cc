// The extension module `gangway._aten`: all of the package that links PyTorch. Its interface is
// described in gangway/_aten.pyi.
#include <Python.h>
// Python's header must come first.
#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/object.h>

#include "../torch_objects.h"
#include "bridge/plugins/torch/carrier.h"
#include "bridge/plugins/torch/error.h"
#include "bridge/plugins/torch/tensor_facts.h"

namespace gangway::python {
namespace {

using pytorch::CarrierOf;

at::Tensor& TensorAt(void* handle) { return *static_cast<at::Tensor*>(handle); }

// An alias with a shape of its own and no gradient. An ordinary tensor needs no dispatcher for
// that.
at::Tensor Detached(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!pytorch::IsOrdinary(impl)) return tensor.detach();
  return at::Tensor(impl.shallow_copy_and_detach(impl.version_counter(),
                                                 /*allow_tensor_metadata_change=*/true));
}

const char* WhyAutogradForbids(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return nullptr;
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    return "this tensor requires grad, and autograd does not cross the bridge. Pass x.detach(), or "
           "work under torch.no_grad().";
  }
  if (!tensor._fw_grad(/*level=*/0).defined()) return nullptr;
  return "this tensor has a forward-mode tangent, and autograd does not cross the bridge. Pass "
         "x.detach().";
}

void* NewHandle(PyObject* object, bool itself) {
  HANDLE_TH_ERRORS
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (const char* why = WhyAutogradForbids(tensor)) return PyErr_Format(PyExc_BufferError, why);
  return new at::Tensor(itself ? tensor : Detached(tensor));
  END_HANDLE_TH_ERRORS
}

// Those that PyTorch's context managers set and restore, and that can change a result.
bool HasDefaultSettings() {
  const at::Context& context = at::globalContext();
  const auto is_exact = [&](at::Float32Backend backend) {
    return context.float32Precision(backend, at::Float32Op::MATMUL) <= at::Float32Precision::IEEE;
  };
  return !context.deterministicAlgorithms() && context.userEnabledMkldnn() &&
         !context.deterministicMkldnn() && context.userEnabledNNPACK() &&
         context.userEnabledCuDNN() && !context.deterministicCuDNN() && !context.benchmarkCuDNN() &&
         context.userEnabledFlashSDP() && context.userEnabledMemEfficientSDP() &&
         context.userEnabledMathSDP() && context.userEnabledCuDNNSDP() &&
         is_exact(at::Float32Backend::CUDA) && is_exact(at::Float32Backend::MKLDNN) &&
         c10::get_default_dtype_as_scalartype() == c10::kFloat;
}

constinit TorchObjects objects = {
    .is_tensor =
        [](PyObject* object) {
          return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
        },
    .new_handle = NewHandle,
    .is_on_host = [](void* handle) { return TensorAt(handle).is_cpu(); },
    .delete_handle = [](void* handle) { delete &TensorAt(handle); },
    .has_default_settings = HasDefaultSettings,
    .unshare =
        [](void* handle, gw_error* error) {
          return pytorch::Guarded(error, [&] { TensorAt(handle).storage().mutable_data(); });
        },
};

PyObject* Wrap(PyObject* /*module*/, PyObject* address) {
  HANDLE_TH_ERRORS
  void* handle = PyLong_AsVoidPtr(address);
  return handle != nullptr ? THPVariable_Wrap(Detached(TensorAt(handle))) : nullptr;
  END_HANDLE_TH_ERRORS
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

PyObject* Objects(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyCapsule_New(&objects, TorchObjects::kCapsuleName, nullptr);
}

PyMethodDef methods[] = {
    {"carry", Carry, METH_O}, {"objects", Objects, METH_NOARGS}, {"wrap", Wrap, METH_O}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_aten", nullptr, -1, methods};

}  // namespace
}  // namespace gangway::python

PyMODINIT_FUNC PyInit__aten() { return PyModule_Create(&gangway::python::definition); }
