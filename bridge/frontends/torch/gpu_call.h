// An intercepted op on a GPU. It runs on the caller's current stream and in PyTorch's memory, so
// that to the rest of the program it is an op like any other.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <mutex>
#include <optional>
#include <vector>

#include "interception.h"

namespace gangway::pytorch {

// The GPU of the first written tensor, else of the first tensor, else the first that is named.
// Gives each plain "cuda" its index, which is the current device's only until the op starts.
std::optional<c10::Device> ChooseGpu(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

// For a call, or a tensor, on `device`.
CallOptions InterceptedOn(Interception& interception, c10::Device device);

// Shares a tensor of the caller's, on any device.
TensorHandle Adopt(Interception& interception, at::Tensor tensor);

// Gives one call's native kernel its memory from PyTorch's allocator.
class TorchAllocator final : public Allocator {
 public:
  TorchAllocator(Interception& interception, c10::Device device);

  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override;
  void Deallocate(void* data, size_t size, Stream* stream) override;
  bool stream_ordered() const override { return true; }
  bool foreign() const override { return true; }

  // The storage that starts at `data`, or a null one.
  c10::Storage StorageAt(const void* data);

 private:
  struct Block {
    c10::Storage storage;
    const void* data;
    TensorHandle pin;  // keeps the bytes even if the storage is resized
  };

  Interception& interception_;
  const c10::Stream stream_;
  std::mutex mutex_;
  std::vector<Block> blocks_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_
