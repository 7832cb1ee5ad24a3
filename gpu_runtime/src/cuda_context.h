// One device's primary context, with the events and the memory pool that Gangway keeps in it.
#ifndef GANGWAY_GPU_RUNTIME_SRC_CUDA_CONTEXT_H_
#define GANGWAY_GPU_RUNTIME_SRC_CUDA_CONTEXT_H_

#include <memory>
#include <mutex>
#include <vector>

#include "driver.h"

namespace gangway::internal {

class CudaContext final : public RefCounted {
 public:
  static absl::StatusOr<Ref<CudaContext>> Retain(std::shared_ptr<Driver> driver, int ordinal);
  ~CudaContext() override;

  Driver& driver() const { return *driver_; }
  Device device() const { return device_; }
  CUdevice cu_device() const { return cu_device_; }
  CUcontext native() const { return context_; }
  // Null if the device has no memory pools.
  CUmemoryPool pool() const { return pool_; }

  // Calls `function` with this context current, and then restores the thread's. Inside another Run
  // that costs no driver call.
  absl::Status Run(absl::FunctionRef<absl::Status()> function) const;
  // The same for a function that allocates, frees, queries or waits. Unless the thread's capture
  // mode is relaxed, those invalidate a capture that any other stream is in.
  absl::Status RunRelaxed(absl::FunctionRef<absl::Status()> function) const;
  // RunRelaxed for foreign code, which may change the thread's context.
  absl::Status RunForeign(absl::FunctionRef<absl::Status()> function) const;

  // Fails with kFailedPrecondition if the stream is being captured. Needs the context current.
  absl::Status CheckNotCapturing(CUstream stream) const;

  // Events are reused, since there is one for each op. Take needs the context to be current. Give
  // never calls the driver.
  absl::StatusOr<CUevent> TakeEvent();
  void GiveEvent(CUevent event);

 private:
  CudaContext(std::shared_ptr<Driver> driver, int ordinal)
      : driver_(std::move(driver)), device_(Device::Gpu(ordinal)) {}

  absl::Status CreatePool();
  absl::Status Push(absl::FunctionRef<absl::Status()> function) const;

  const std::shared_ptr<Driver> driver_;
  const Device device_;
  CUdevice cu_device_ = 0;
  CUcontext context_ = nullptr;
  CUmemoryPool pool_ = nullptr;

  std::mutex mutex_;
  std::vector<CUevent> spare_events_;
};

// In cuda_stream.cc.
absl::StatusOr<Ref<Stream>> CreateCudaStream(const Ref<CudaContext>& context);
absl::StatusOr<Ref<Stream>> AdoptCudaStream(const Ref<CudaContext>& context, CUstream stream,
                                            std::shared_ptr<void> owner);

inline CUstream Native(const Stream& stream) { return static_cast<CUstream>(stream.native()); }

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_CUDA_CONTEXT_H_
