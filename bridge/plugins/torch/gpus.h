// PyTorch's CUDA devices and streams. Everything here is looked up at run time or goes through
// c10's device-generic interfaces, so one source serves CPU and CUDA builds of PyTorch.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace gangway::pytorch {

// `stream` is a CUstream throughout. No call waits on the host.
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
  // A fence may come from any thread, so it also covers PyTorch's own streams that have followed.
  void Fence(c10::Device device, void* stream) const;
  void Follow(c10::Device device, void* stream) const;

  // Makes `device` and `stream` PyTorch's current ones for a scope, then restores them and the
  // thread's CUDA context. Does nothing for the host.
  class Scope {
   public:
    Scope(const Gpus& gpus, c10::Device device, void* stream) : gpus_(gpus) {
      if (device.is_cuda()) Enter(device, stream);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (guard_ != nullptr) Leave();
    }

   private:
    void Enter(c10::Device device, void* stream);
    void Leave();

    const Gpus& gpus_;
    void* guard_ = nullptr;
    void* context_ = nullptr;
  };

 private:
  struct Followers {
    std::mutex mutex;
    std::vector<c10::Stream> streams;
  };

  void CheckGpu(c10::Device device) const;

  int count_ = 0;
  std::unique_ptr<Followers> followers_ = std::make_unique<Followers>();
  // Each returns 0 on success.
  int32_t (*create_stream_guard_)(void* stream, int32_t device_index, void** guard) = nullptr;
  int32_t (*delete_stream_guard_)(void* guard) = nullptr;
  int (*get_context_)(void** context) = nullptr;
  int (*set_context_)(void* context) = nullptr;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_GPUS_H_
