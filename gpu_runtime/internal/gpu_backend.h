// What the rest of the library needs of a Gpu, free of cuda.h so that it builds without CUDA.
#ifndef GANGWAY_GPU_RUNTIME_INTERNAL_GPU_BACKEND_H_
#define GANGWAY_GPU_RUNTIME_INTERNAL_GPU_BACKEND_H_

#include "gangway/gpu.h"
#include "gangway/registry.h"
#include "host_runtime/internal/kernels/elementwise.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "registry/internal/devices.h"

namespace gangway::internal {

// Marks all the work that a device has been given, on any stream. It does not keep its Gpu alive.
class DeviceFence : public RefCounted {
 public:
  // Whether the others wait on the host, as they must before CUDA 12.5.
  virtual bool blocks() const = 0;
  virtual absl::StatusOr<Ref<Event>> Record() = 0;
  // The opposite: all that the device is given from now on waits for what is on `stream`.
  virtual absl::Status Follow(Stream& stream) = 0;
};

// Every Gpu is one of these, and so is CUDA's kind of device.
class GpuBackend : public Gpu, public DeviceBackend {
 public:
  absl::StatusOr<Ref<Stream>> CreateStream(Device device) override = 0;
  absl::StatusOr<Ref<Allocator>> DeviceAllocator(Device device) override = 0;
  absl::StatusOr<Ref<Allocator>> ManagedAllocator(Device device) override = 0;
  void Reclaim() override = 0;

  // Adds dense_gpu's conversions.
  virtual absl::Status AddConversions(Registry& registry) = 0;

  // Queues a kernel over tensors of one shape on the stream's device.
  virtual absl::Status Elementwise(Stream& stream, Arithmetic kernel, const DenseTensor& a,
                                   const DenseTensor& b, const DenseTensor& out) = 0;

  // A runtime calls the first as it starts, and the second as it ends.
  virtual void Attach() = 0;
  virtual void Detach() = 0;
  // From now on its streams are never destroyed, because a framework remembers them.
  virtual void KeepStreams() = 0;

  virtual absl::StatusOr<Ref<DeviceFence>> Fence(Device device) = 0;
  // Takes memory back from a consumer that may have used it on any stream. `outsider`, unless null,
  // is the key of that consumer's Allocation::Outsider. Calls no driver, and never blocks.
  //
  // The memory is held until the device is fenced: by FenceReturned, by Reclaim, or at once if
  // more than GpuOptions::retained_bytes is held or no runtime is left to do it later.
  virtual void TakeBack(Device device, Ref<Allocation> allocation,
                        std::shared_ptr<void> outsider) = 0;
  // For a caller that has just seen that its own stream is not being captured. Never blocks.
  virtual void FenceReturned(Device device) = 0;

  // Calls foreign code that may change the thread's CUDA context, and restores it.
  virtual absl::Status InContext(Device device, absl::FunctionRef<absl::Status()> function) = 0;
  // Blocks until every stream of the device is idle, whoever owns it.
  virtual absl::Status WaitForDevice(Device device) = 0;
  // Runs `work` soon, on a thread that may block and call the driver. Reclaim waits for it.
  virtual void Defer(absl::AnyInvocable<void() &&> work) = 0;
  virtual void ReportBackgroundError(const absl::Status& error) = 0;
  // The driver's cuGetProcAddress_v2.
  virtual void* get_proc_address() const = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_INTERNAL_GPU_BACKEND_H_
