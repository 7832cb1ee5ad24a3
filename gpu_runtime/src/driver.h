// The CUDA driver's entry points, from whichever library was asked for.
#ifndef GANGWAY_GPU_RUNTIME_SRC_DRIVER_H_
#define GANGWAY_GPU_RUNTIME_SRC_DRIVER_H_

#include <cuda.h>
#include <cudaTypedefs.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gangway/gpu.h"
#include "poller.h"

// Each with the version of the signature that a request for CUDA 12.0 gets.
#define GW_DRIVER_FUNCTIONS(X)      \
  X(CtxEnablePeerAccess, 4000)      \
  X(CtxPopCurrent, 4000)            \
  X(CtxPushCurrent, 4000)           \
  X(CtxSynchronize, 2000)           \
  X(DeviceCanAccessPeer, 4000)      \
  X(DeviceGet, 2000)                \
  X(DeviceGetAttribute, 2000)       \
  X(DeviceGetCount, 2000)           \
  X(DeviceGetName, 2000)            \
  X(DevicePrimaryCtxRelease, 11000) \
  X(DevicePrimaryCtxRetain, 7000)   \
  X(DriverGetVersion, 2020)         \
  X(EventCreate, 2000)              \
  X(EventDestroy, 4000)             \
  X(EventQuery, 2000)               \
  X(EventRecord, 2000)              \
  X(EventSynchronize, 2000)         \
  X(GetErrorName, 6000)             \
  X(Init, 2000)                     \
  X(LaunchKernel, 4000)             \
  X(MemAllocFromPoolAsync, 11020)   \
  X(MemAllocManaged, 6000)          \
  X(MemFree, 3020)                  \
  X(MemFreeAsync, 11020)            \
  X(MemFreeHost, 2000)              \
  X(MemHostAlloc, 2020)             \
  X(MemPoolCreate, 11020)           \
  X(MemPoolDestroy, 11020)          \
  X(MemPoolSetAccess, 11020)        \
  X(MemPoolSetAttribute, 11020)     \
  X(MemPoolTrimTo, 11020)           \
  X(MemcpyAsync, 4000)              \
  X(MemcpyPeerAsync, 4000)          \
  X(ModuleGetFunction, 2000)        \
  X(ModuleLoadData, 2000)           \
  X(ModuleUnload, 2000)             \
  X(PointerGetAttributes, 7000)     \
  X(StreamCreate, 2000)             \
  X(StreamDestroy, 4000)            \
  X(StreamGetCtx, 9020)             \
  X(StreamIsCapturing, 10000)       \
  X(StreamSynchronize, 2000)        \
  X(StreamWaitEvent, 3020)          \
  X(ThreadExchangeStreamCaptureMode, 10010)

// Calls cu<function>, and gives an absl::Status.
#define GW_CUDA(driver, function, ...) \
  (driver).Check((driver).function(__VA_ARGS__), "cu" #function)

// For a call that memory safety rests on, such as a free or a wait. See Driver::Insist.
#define GW_CUDA_INSIST(driver, function, ...) \
  (driver).Insist([&] { return (driver).function(__VA_ARGS__); }, "cu" #function)

namespace gangway::internal {

inline constexpr char kNoDevice[] = "the CUDA driver has no device";

class Driver {
 public:
  // Fails as Gpu::Open does.
  static absl::StatusOr<std::shared_ptr<Driver>> Load(const GpuOptions& options);

  // Fails in a child that was forked after a driver had been loaded.
  static absl::Status CheckProcess();

  const std::string& name() const { return name_; }
  int version() const { return version_; }
  PFN_cuGetProcAddress_v12000 get_proc_address() const { return get_proc_address_; }
  // Runs `callback` once `events` are done, on a thread whose calls invalidate no stream capture.
  // It must keep the driver alive.
  void WhenDone(Events events, Poller::Callback callback);
  Poller& poller() { return poller_; }
  Poller& unused_memory() { return *unused_memory_; }

  absl::Status Check(CUresult result, const char* function) const;
  // Reports a failure as a background error and, unless the context is lost, tries once more.
  absl::Status Insist(absl::FunctionRef<CUresult()> call, const char* function);
  // Whether an error from Check means that the context can do no more work.
  static bool IsLoss(const absl::Status& error);
  void ReportBackgroundError(const absl::Status& error) const;

#define GW_DECLARE(function, version) PFN_cu##function##_v##version function = nullptr;
  GW_DRIVER_FUNCTIONS(GW_DECLARE)
#undef GW_DECLARE
  // Null before CUDA 12.5.
  CUresult (*CtxRecordEvent)(CUcontext context, CUevent event) = nullptr;
  CUresult (*CtxWaitEvent)(CUcontext context, CUevent event) = nullptr;

  // Whether a framework may use a stream of Gangway's after Gangway has finished with it.
  std::atomic<bool> keeps_streams{false};

 private:
  std::string name_;
  int version_ = 0;
  PFN_cuGetProcAddress_v12000 get_proc_address_ = nullptr;
  std::function<void(const absl::Status&)> on_background_error_;
  std::atomic<bool> reported_lost_context_{false};
  Poller poller_;
  const std::shared_ptr<Poller> unused_memory_ = Poller::ForUnusedMemory();
};

inline CUdeviceptr DevicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_DRIVER_H_
