#include "deferred_op.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace gangway::stand_in {
namespace {

// The simulator has reported it already.
struct Fault {};

void Check(CUresult result) {
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  TORCH_CHECK(result == CUDA_SUCCESS, "CUDA error: ", text);
}

// Declares the access of each run of neighbouring elements, and returns where the first one is.
void* Touch(const gw_sim_thread* thread, const at::Tensor& layout, const char* first,
            gw_sim_access access) {
  std::vector<std::pair<int64_t, int64_t>> steps;  // in bytes, and how many of each
  for (int64_t dim = 0; dim < layout.dim(); ++dim) {
    if (layout.size(dim) > 1 && layout.stride(dim) != 0)
      steps.emplace_back(layout.stride(dim) * layout.element_size(), layout.size(dim));
  }
  std::ranges::sort(steps);
  int64_t run = layout.element_size();
  auto outer = steps.begin();
  for (; outer != steps.end() && outer->first <= run; ++outer) {
    run += outer->first * (outer->second - 1);
  }
  int64_t runs = 1;
  for (auto step = outer; step != steps.end(); ++step) runs *= step->second;
  void* bytes = nullptr;
  while (runs-- > 0) {
    int64_t offset = 0;
    int64_t rest = runs;
    for (auto step = outer; step != steps.end(); rest /= step++->second) {
      offset += rest % step->second * step->first;
    }
    bytes = thread->access(thread, first + offset, run, 1, access);
    if (bytes == nullptr) throw Fault();
  }
  return bytes;
}

// The kernel has the op's name, for the simulator's reports.
CUfunction FunctionFor(const std::string& name, c10::DeviceIndex device, gw_sim_kernel_body body) {
  static std::mutex mutex;
  static auto& modules = *new std::map<c10::DeviceIndex, CUmodule>;
  static auto& functions = *new std::map<std::pair<std::string, c10::DeviceIndex>, CUfunction>;
  const std::lock_guard lock(mutex);
  CUfunction& function = functions[{name, device}];
  if (function != nullptr) return function;
  const size_t pointer = sizeof(void*);
  gw_sim_register_kernel(name.c_str(), body, &pointer, 1);
  if (modules[device] == nullptr) Check(cuModuleLoadData(&modules[device], "PyTorch's kernels"));
  Check(cuModuleGetFunction(&function, modules[device], name.c_str()));
  return function;
}

CUstream CurrentStream(c10::DeviceIndex device) {
  static const auto kGet = reinterpret_cast<int32_t (*)(int32_t, CUstream*)>(
      dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  CUstream stream = nullptr;
  TORCH_CHECK(kGet(device, &stream) == 0, "PyTorch has no current stream");
  return stream;
}

}  // namespace

c10::IValue MapTensors(const c10::IValue& value,
                       c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(MapTensors(item, replace));
  return list;
}

at::Tensor Like(const at::Tensor& tensor, c10::Storage storage, int64_t offset) {
  const c10::DispatchKey key =
      storage.device().is_meta() ? c10::DispatchKey::Meta : c10::DispatchKey::CPU;
  at::Tensor like = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), tensor.dtype());
  like.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), offset);
  like._set_conj(tensor.is_conj());
  like._set_neg(tensor.is_neg());
  return like;
}

bool IsWritten(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

DeferredOp::DeferredOp(const c10::OperatorHandle& op, const c10::Stack& arguments,
                       const c10::Stack& results)
    : op_(op) {
  const auto add = [this](const c10::IValue& value, gw_sim_access access) {
    values_.push_back(MapTensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) {  // A real kernel would get its value at the launch too.
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
      }
      const void* first = access == GW_SIM_WRITE ? tensor.data_ptr() : tensor.const_data_ptr();
      uses_.push_back({static_cast<const char*>(first), access});
      const c10::Storage nothing({}, 0, c10::DataPtr(nullptr, c10::kMeta));
      return Like(tensor, nothing, 0);
    }));
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    add(arguments[i], IsWritten(op.schema().arguments()[i]) ? GW_SIM_WRITE : GW_SIM_READ);
  }
  for (const c10::IValue& result : results) add(result, GW_SIM_WRITE);
}

void DeferredOp::Launch(std::unique_ptr<DeferredOp> op, c10::DeviceIndex device) {
  CUstream stream = CurrentStream(device);
  // Through the runtime API, which gives a new thread its context as a real launch would.
  cudaStreamCaptureStatus status{};
  Check(static_cast<CUresult>(cudaStreamIsCapturing(stream, &status)));
  op->in_graph_ = status != cudaStreamCaptureStatusNone;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  Check(cuThreadExchangeStreamCaptureMode(&mode));
  CUfunction function = [&] {
    const auto restore = c10::make_scope_exit([&] { cuThreadExchangeStreamCaptureMode(&mode); });
    return FunctionFor(toString(op->op_.operator_name()), device, Body);
  }();
  DeferredOp* pointer = op.get();
  void* params[] = {&pointer};
  Check(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, params, nullptr));
  std::ignore = op.release();
}

void DeferredOp::Body(const gw_sim_thread* thread, const void* const* params) {
  const DeferredOp* op = *static_cast<DeferredOp* const*>(params[0]);
  const std::unique_ptr<const DeferredOp> owner(op->in_graph_ ? nullptr : op);
  try {
    op->Run(thread);
  } catch (const c10::Error& error) {
    // On a GPU an assertion would fail, which ends the context as this does.
    std::fprintf(stderr, "%s: %s\n", op->op_.schema().name().c_str(),
                 error.what_without_backtrace());
    thread->access(thread, nullptr, 1, 1, GW_SIM_READ);
  } catch (const Fault&) {
    return;
  }
}

void DeferredOp::Run(const gw_sim_thread* thread) const {
  const c10::InferenceMode below_autograd;
  auto use = uses_.begin();
  c10::Stack stack;
  for (const c10::IValue& value : values_) {
    stack.push_back(MapTensors(value, [&](const at::Tensor& layout) {
      if (!layout.is_meta()) return layout;
      const auto [first, access] = *use++;
      void* bytes = layout.numel() != 0 ? Touch(thread, layout, first, access) : nullptr;
      const size_t size =
          at::detail::computeStorageNbytes(layout.sizes(), layout.strides(), layout.element_size());
      return Like(layout, c10::Storage({}, size, c10::DataPtr(bytes, c10::kCPU)), 0);
    }));
  }
  const c10::Stack outputs = torch::jit::pop(stack, op_.schema().returns().size());
  op_.callBoxed(stack);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].isNone()) continue;
    std::vector<at::Tensor> computed;
    MapTensors(stack[i], [&](const at::Tensor& tensor) { return computed.emplace_back(tensor); });
    auto next = computed.begin();
    MapTensors(outputs[i], [&](const at::Tensor& output) { return output.copy_(*next++); });
  }
}

}  // namespace gangway::stand_in
