#include "gpu.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "driver.h"
#include "elementwise.ptx.h"

namespace reference {
namespace {

// Giving up on a clean-up call would leak or leave work unordered, so an error that may pass gets a
// second try. After a fault on the device the call may have taken effect, and must not be repeated.
// Returns the first result, which the caller still reports if it can.
template <typename Call, typename... Args>
CUresult Insist(const Call& call, Args... args) {
  const CUresult result = call(args...);
  if (result == CUDA_ERROR_UNKNOWN || result == CUDA_ERROR_OUT_OF_MEMORY) call(args...);
  return result;
}

// Keeps a context current from Push until Pop or the end of the scope. Never throws.
class CurrentContext {
 public:
  explicit CurrentContext(const Driver& driver) : driver_(driver) {}
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() { Pop(); }

  CUresult Push(CUcontext context) {
    const CUresult result = driver_.cuCtxPushCurrent(context);
    pushed_ = result == CUDA_SUCCESS;
    return result;
  }

  CUresult Pop() {
    if (!std::exchange(pushed_, false)) return CUDA_SUCCESS;
    CUcontext popped = nullptr;
    return Insist(driver_.cuCtxPopCurrent, &popped);
  }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

class CudaGpu final : public Gpu, public std::enable_shared_from_this<CudaGpu> {
 public:
  CudaGpu(const Driver& driver, int ordinal) : driver_(driver), ordinal_(ordinal) {}

  ~CudaGpu() override {
    if (context_ == nullptr) return;
    CleanUp([&] {
      if (stream_ != nullptr) {
        // The only host wait: the module and the context must outlast the work that uses them.
        Insist(driver_.cuStreamSynchronize, stream_);
        Insist(driver_.cuStreamDestroy, stream_);
      }
      if (event_ != nullptr) Insist(driver_.cuEventDestroy, event_);
      if (module_ != nullptr) Insist(driver_.cuModuleUnload, module_);
    });
    Insist(driver_.cuDevicePrimaryCtxRelease, device_);
  }

  std::shared_ptr<Allocation> Allocate(size_t size) override {
    auto allocation = std::make_shared<Allocation>();
    allocation->device = {kDLCUDA, ordinal_};
    if (size == 0) return allocation;
    // Freeing on our stream is enough: Gangway drops a view only when its own work on it is done.
    allocation->free = [this, keep = shared_from_this(), owned = allocation.get()] {
      const auto address = reinterpret_cast<CUdeviceptr>(owned->data);
      if (address != 0) CleanUp([&] { Insist(driver_.cuMemFreeAsync, address, stream_); });
    };
    Use([&] {
      CUdeviceptr address = 0;
      driver_.Check(driver_.cuMemAllocAsync(&address, size, stream_), "allocate GPU memory");
      allocation->data = reinterpret_cast<std::byte*>(address);
      allocation->size = size;
    });
    return allocation;
  }

  void Launch(const Elementwise& kernel, void* stream) override {
    constexpr int64_t kBlockSize = 256;
    constexpr int64_t kMaxBlocks = 4096;
    const int64_t blocks = std::min((kernel.count + kBlockSize - 1) / kBlockSize, kMaxBlocks);
    void* params[] = {const_cast<Elementwise*>(&kernel)};
    auto* caller = static_cast<CUstream>(stream);
    Use([&] {
      driver_.Check(Order(caller, stream_), "wait for the caller's stream");
      driver_.Check(driver_.cuLaunchKernel(function_, blocks, 1, 1, kBlockSize, 1, 1, 0, stream_,
                                           params, nullptr),
                    "launch the kernel");
      driver_.Check(Insist([&] { return Order(stream_, caller); }),
                    "make the caller's stream wait");
    });
  }

  void Fence(void* stream) override {
    if (!ready_) return;  // Nothing has been queued.
    Use([&] {
      driver_.Check(Order(stream_, static_cast<CUstream>(stream)), "make the caller's stream wait");
    });
  }

  void Follow(void* stream) override {
    Use([&] {
      driver_.Check(Order(static_cast<CUstream>(stream), stream_), "wait for the caller's stream");
    });
  }

 private:
  // Runs `body` with our resources made and our context current.
  template <typename Body>
  void Use(const Body& body) {
    if (!ready_) Prepare();
    InContext(body);
  }

  template <typename Body>
  void InContext(const Body& body) {
    CurrentContext current(driver_);
    driver_.Check(current.Push(context_), "make the GPU's context current");
    body();
    driver_.Check(current.Pop(), "restore the thread's context");
  }

  // As InContext, for callers that cannot report a failure.
  template <typename Body>
  void CleanUp(const Body& body) {
    CurrentContext current(driver_);
    Insist([&] { return current.Push(context_); });
    body();
  }

  // Stores what `make` gives in `handle`, unless that is set already.
  template <typename Handle, typename Make>
  void Ensure(Handle& handle, const char* action, const Make& make) {
    if (handle != nullptr) return;
    Handle made = nullptr;
    driver_.Check(make(&made), action);
    handle = made;
  }

  // After a failure, the next call carries on from the step that failed.
  void Prepare() {
    const std::scoped_lock lock(mutex_);
    if (ready_) return;
    Ensure(context_, "retain the GPU's primary context", [&](CUcontext* out) {
      driver_.Check(driver_.cuDeviceGet(&device_, ordinal_), "find the GPU");
      return driver_.cuDevicePrimaryCtxRetain(out, device_);
    });
    InContext([&] {
      Ensure(stream_, "create a stream",
             [&](CUstream* out) { return driver_.cuStreamCreate(out, CU_STREAM_NON_BLOCKING); });
      Ensure(event_, "create an event",
             [&](CUevent* out) { return driver_.cuEventCreate(out, CU_EVENT_DISABLE_TIMING); });
      Ensure(module_, "load the kernel",
             [&](CUmodule* out) { return driver_.cuModuleLoadData(out, kPtx); });
      Ensure(function_, "find the kernel", [&](CUfunction* out) {
        return driver_.cuModuleGetFunction(out, module_, kKernelName);
      });
    });
    ready_ = true;
  }

  // Makes `then` wait for the work now on `first`. One event serves every exchange, because a wait
  // is for what the event held when the wait was queued.
  CUresult Order(CUstream first, CUstream then) {
    const std::scoped_lock lock(mutex_);
    const CUresult result = driver_.cuEventRecord(event_, first);
    return result != CUDA_SUCCESS ? result : driver_.cuStreamWaitEvent(then, event_, 0);
  }

  const Driver driver_;
  const int ordinal_;

  std::mutex mutex_;  // for preparing, and for what `event_` holds
  std::atomic<bool> ready_ = false;
  // Constant once `ready_`.
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent event_ = nullptr;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

}  // namespace

std::vector<std::shared_ptr<Gpu>> FindGpus(void* get_proc_address) {
  if (get_proc_address == nullptr) return {};
  const Driver driver(get_proc_address);
  driver.Check(driver.cuInit(0), "initialise the CUDA driver");
  int count = 0;
  driver.Check(driver.cuDeviceGetCount(&count), "count the GPUs");
  std::vector<std::shared_ptr<Gpu>> gpus;
  gpus.reserve(count);
  for (int i = 0; i < count; ++i) gpus.push_back(std::make_shared<CudaGpu>(driver, i));
  return gpus;
}

}  // namespace reference
