// A runtime's GPUs, with the default stream and allocator of each. Shared with the plugins, whose
// tensors may outlive the runtime.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_

#include <mutex>
#include <vector>

#include "gpu_runtime/internal/gpu_backend.h"
#include "registry/internal/environment.h"

namespace gangway::internal {

class Devices {
 public:
  using Resources = Environment::GpuResources;

  // `gpu` may be null.
  explicit Devices(Ref<Gpu> gpu);

  GpuBackend* gpu() const { return gpu_.get(); }
  int num_gpus() const { return static_cast<int>(resources_.size()); }
  absl::Status Check(Device device) const {
    return device.is_gpu() ? CheckDevice(device, num_gpus()) : absl::OkStatus();
  }

  // Replace a default. Only before the devices are in use.
  absl::Status Use(Ref<Stream> stream);
  absl::Status Use(Ref<Allocator> allocator);

  // Makes whichever default is missing.
  absl::StatusOr<Resources> Get(Device device);
  absl::StatusOr<Ref<Stream>> StreamOf(Device device, const CallOptions& options = {});
  // Waits for the default streams. A forked child has none.
  absl::Status Synchronize();

  // Calls foreign code about `device`, and restores the thread's CUDA context afterwards.
  template <typename Function>
  absl::Status Run(Device device, Function function) const {
    return device.is_gpu() && gpu_ ? gpu_->InContext(device, function) : function();
  }

 private:
  const Ref<GpuBackend> gpu_;
  const ForkStamp made_;
  std::mutex mutex_;
  std::vector<Resources> resources_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_
