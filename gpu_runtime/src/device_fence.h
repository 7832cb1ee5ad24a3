// Orders work after all that a device has been given, on any stream of anyone's. That is the only
// way to follow a consumer whose streams are unknown, or may be gone.
//
// Recording one invalidates any stream capture on the device, and no call tells whether there is
// one. So memory that such a consumer gives back waits here for a moment that the caller chooses.
#ifndef GANGWAY_GPU_RUNTIME_SRC_DEVICE_FENCE_H_
#define GANGWAY_GPU_RUNTIME_SRC_DEVICE_FENCE_H_

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda_context.h"
#include "gpu_runtime/internal/gpu_backend.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway::internal {

class CudaDeviceFence final : public DeviceFence {
 public:
  CudaDeviceFence(Ref<CudaContext> context, Ref<Stream> own)
      : context_(std::move(context)), own_(std::move(own)) {}

  bool blocks() const override { return context_->driver().CtxRecordEvent == nullptr; }
  absl::StatusOr<Ref<Event>> Record() override;
  absl::Status Follow(Stream& stream) override;

 private:
  const Ref<CudaContext> context_;
  const Ref<Stream> own_;  // which only waits for the device, so that its events stand for that
};

class ReturnedMemory {
 public:
  // As in GpuBackend::TakeBack. Gives the bytes that now wait.
  size_t Add(Ref<Allocation> allocation, std::shared_ptr<void> outsider);
  bool empty();
  // Notes one event of `fence` as a use of each allocation, and lets go of them. If that event
  // cannot be had they stay, unless the device has failed.
  absl::Status FenceAndRelease(DeviceFence& fence);

 private:
  struct Entry {
    Ref<Allocation> allocation;
    std::vector<std::shared_ptr<void>> outsiders;
  };

  std::mutex mutex_;
  std::map<const Allocation*, Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_DEVICE_FENCE_H_
