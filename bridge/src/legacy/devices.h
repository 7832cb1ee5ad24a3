// A runtime's devices, with what its plugins need of CUDA. Shared with the plugins, whose tensors
// may outlive the runtime.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_

#include "gpu_runtime/internal/added_devices.h"
#include "gpu_runtime/internal/gpu_backend.h"

namespace gangway::internal {

class Devices : public DeviceTable {
 public:
  // `gpu` may be null.
  explicit Devices(Ref<Gpu> gpu) : gpu_(static_cast<GpuBackend*>(gpu.get())) {
    if (gpu_ != nullptr) Add(Device::Gpu(0), gpu_->num_devices(), gpu_, std::move(gpu));
  }

  GpuBackend* gpu() const { return gpu_; }

  // Calls foreign code about `device`, and restores the thread's CUDA context afterwards.
  template <typename Function>
  absl::Status Run(Device device, Function function) const {
    return device.is_gpu() && gpu_ != nullptr ? gpu_->InContext(device, function) : function();
  }

 private:
  GpuBackend* const gpu_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_DEVICES_H_
