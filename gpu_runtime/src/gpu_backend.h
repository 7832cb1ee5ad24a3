// What the rest of the library needs of a Gpu, free of cuda.h so that it builds without CUDA.
#ifndef GANGWAY_GPU_RUNTIME_SRC_GPU_BACKEND_H_
#define GANGWAY_GPU_RUNTIME_SRC_GPU_BACKEND_H_

#include "gangway/gpu.h"
#include "gangway/registry.h"
#include "host_runtime/src/elementwise.h"

namespace gangway::internal {

// Every Gpu is one of these.
class GpuBackend : public Gpu {
 public:
  // Adds dense_gpu's conversions.
  virtual absl::Status AddConversions(Registry& registry) = 0;

  // These queue a kernel over tensors of one shape on the stream's device.
  virtual absl::Status Copy(Stream& stream, const DenseTensor& from, const DenseTensor& to) = 0;
  virtual absl::Status Elementwise(Stream& stream, ElementwiseOp op, const DenseTensor& a,
                                   const DenseTensor& b, const DenseTensor& out) = 0;

  // Calls foreign code that may change the thread's CUDA context, and restores it.
  virtual absl::Status InContext(Device device, absl::FunctionRef<absl::Status()> function) = 0;
  // Blocks until every stream of the device is idle, whoever owns it.
  virtual absl::Status WaitForDevice(Device device) = 0;
  // Reclaim for only the buffers that wait for no device work.
  virtual void ReclaimReady() = 0;
  // Runs `work` soon, on a thread that may block and call the driver. Reclaim waits for it.
  virtual void Defer(absl::AnyInvocable<void() &&> work) = 0;
  // Reclaim, and then wait for the devices and return unused memory to the driver.
  virtual void Trim() = 0;
  virtual void ReportBackgroundError(const absl::Status& error) = 0;
  // The driver's cuGetProcAddress_v2.
  virtual void* get_proc_address() const = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_GPU_BACKEND_H_
