#include "gpu_call.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include "bridge/plugins/torch/current_stream.h"
#include "bridge/plugins/torch/schema.h"
#include "values.h"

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

CallOptions InterceptedOn(Interception& interception, c10::Device device) {
  const Device gpu = Device::Gpu(device.index());
  void* native = CurrentStream(device).native;
  return {.stream = interception.StreamFor(gpu, native), .intercepted = true};
}

TensorHandle Adopt(Interception& interception, at::Tensor tensor) {
  const CallOptions options = tensor.is_cuda() ? InterceptedOn(interception, tensor.device())
                                               : CallOptions{.intercepted = true};
  auto handle = std::make_unique<at::Tensor>(std::move(tensor));
  TensorHandle adopted =
      interception.OrThrow(interception.runtime().Adopt(kTorchType, handle.get(), options));
  std::ignore = handle.release();
  return adopted;
}

TorchAllocator::TorchAllocator(Interception& interception, c10::Device device)
    : Allocator({Device::Gpu(device.index()), MemoryKind::kDevice}),
      interception_(interception),
      stream_(CurrentStream(device).stream) {}

absl::StatusOr<void*> TorchAllocator::Allocate(size_t size, Stream* stream) {
  if (size == 0) return nullptr;
  c10::OptionalStreamGuard on_stream;  // A conversion may go on from another thread.
  if (!stream->entered()) on_stream.reset_stream(stream_);
  c10::Storage storage;
  try {
    storage = c10::Storage({}, static_cast<int64_t>(size), c10::GetAllocator(c10::kCUDA),
                           /*resizable=*/true);
  } catch (const c10::OutOfMemoryError& error) {
    return absl::ResourceExhaustedError(error.what_without_backtrace());
  }
  void* data = storage.mutable_data();
  // It has no elements, and so stands for its storage.
  TensorHandle pin =
      Adopt(interception_, at::detail::make_tensor<c10::TensorImpl>(
                               c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA),
                               caffe2::TypeMeta::Make<uint8_t>()));
  const std::lock_guard lock(mutex_);
  blocks_.push_back({std::move(storage), data, std::move(pin)});
  return data;
}

void TorchAllocator::Deallocate(void* data, size_t /*size*/, Stream* /*stream*/) {
  Block freed;  // dropped after the lock
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(blocks_, data, &Block::data);
  if (found == blocks_.end()) return;
  freed = std::move(*found);
  blocks_.erase(found);
}

c10::Storage TorchAllocator::StorageAt(const void* data) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(blocks_, data, &Block::data);
  return found != blocks_.end() ? found->storage : c10::Storage();
}

}  // namespace gangway::pytorch
