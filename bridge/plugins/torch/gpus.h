// PyTorch's CUDA devices and streams. Everything here is looked up at run time or goes through
// c10's device-generic interfaces, so one source serves CPU and CUDA builds of PyTorch.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <mutex>
#include <vector>

#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

namespace gangway::pytorch {

struct CudaStream {
  bool operator==(const CudaStream&) const = default;

  c10::Stream stream;
  void* native;  // the CUstream
};

// Only for a CUDA build.
inline CudaStream CurrentStream(c10::Device device) {
  static const auto kGetNative = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  CudaStream current = {c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device), nullptr};
  TORCH_CHECK(kGetNative(device.index(), &current.native) == 0, "there is no stream on ", device);
  return current;
}

// `stream` is a CUstream throughout. No call waits on the host. Gangway makes the device's context
// current around each call that takes a stream.
class Gpus {
 public:
  // Finds none unless PyTorch was built with CUDA and `get_proc_address` belongs to the system's
  // driver, which is the only one that PyTorch can use.
  explicit Gpus(void* get_proc_address);

  int count() const { return count_; }
  // Fails for a CUDA device that is not among them.
  void Check(c10::Device device) const {
    if (device.is_cuda()) CheckGpu(device);
  }

  // Makes `stream` wait for the thread's current stream on `device`, and the other way round.
  // A fence may come from any thread, so it also covers those that were current in earlier calls.
  // Both fail rather than touch a stream that is being captured.
  void Fence(c10::Device device, void* stream) const;
  void Follow(c10::Device device, void* stream) const;

  // Makes `device` and `stream` PyTorch's current ones for a scope, then restores them. Does
  // nothing for the host.
  class Scope {
   public:
    Scope(const Gpus& gpus, c10::Device device, void* stream) : gpus_(gpus) {
      if (device.is_cuda()) Enter(device, stream);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (guard_ != nullptr) gpus_.delete_stream_guard_(guard_);
    }

   private:
    void Enter(c10::Device device, void* stream);

    const Gpus& gpus_;
    void* guard_ = nullptr;
  };

 private:
  void CheckGpu(c10::Device device) const;
  void RefuseCapture(const CudaStream& stream) const;
  // The thread's current stream, which later fences cover too.
  CudaStream UsersStream(c10::Device device) const;

  int count_ = 0;
  mutable std::mutex mutex_;  // for `followers_`
  mutable std::vector<CudaStream> followers_;
  // Each returns 0 on success.
  int32_t (*create_stream_guard_)(void* stream, int32_t device_index, void** guard) = nullptr;
  int32_t (*delete_stream_guard_)(void* guard) = nullptr;
  int (*is_capturing_)(void* stream, int* status) = nullptr;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_
