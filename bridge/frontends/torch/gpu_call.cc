// An intercepted op on a GPU. It runs on the caller's current stream and in PyTorch's memory, so
// that to the rest of the program it is an op like any other.
#include <ATen/core/Tensor.h>
#include <c10/core/StreamGuard.h>

#include "bridge/plugins/torch/error.h"
#include "bridge/plugins/torch/gpus.h"
#include "bridge/plugins/torch/op.h"
#include "interception.h"

namespace gangway::pytorch {
namespace {

std::optional<c10::Device> GpuOf(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().is_cuda()) return value.toTensor().device();
  if (!value.isList()) return std::nullopt;
  for (const c10::IValue& item : value.toListRef()) {
    if (!item.isTensor() && !item.isNone()) break;
    if (const std::optional<c10::Device> gpu = GpuOf(item)) return gpu;
  }
  return std::nullopt;
}

}  // namespace

std::optional<c10::Device> ChooseGpu(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t count = schema.arguments().size();
  std::optional<c10::Device> written;
  std::optional<c10::Device> read;
  std::optional<c10::Device> named;
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = torch::jit::peek(stack, i, count);
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return std::nullopt;
      if (!argument.toDevice().has_index())
        argument = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
      if (!named) named = argument.toDevice();
    } else if (auto& first = IsWritten(schema.arguments()[i]) ? written : read; !first) {
      first = GpuOf(argument);
    }
  }
  return written ? written : read ? read : named;
}

gw_code FindCurrentStream(int32_t gpu, void** stream, int64_t* number, gw_error* error) {
  return Guarded(error, [&] {
    const CudaStream current = CurrentStream({c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)});
    *stream = current.native;
    *number = current.stream.id();
  });
}

gw_code AllocateOnGpu(int32_t gpu, const int64_t* stream, size_t size, void** data,
                      gw_handle** storage, gw_error* error) {
  return Guarded(error, [&] {
    c10::OptionalStreamGuard on_stream;
    if (stream != nullptr) {
      on_stream.reset_stream(
          c10::Stream::unpack3(*stream, static_cast<c10::DeviceIndex>(gpu), c10::kCUDA));
    }
    c10::Storage made({}, static_cast<int64_t>(size), c10::GetAllocator(c10::kCUDA),
                      /*resizable=*/true);
    *data = made.mutable_data();
    *storage = reinterpret_cast<gw_handle*>(new at::Tensor(at::detail::make_tensor<c10::TensorImpl>(
        std::move(made), c10::DispatchKeySet(c10::DispatchKey::CUDA),
        caffe2::TypeMeta::Make<uint8_t>())));
  });
}

}  // namespace gangway::pytorch
