// A TFE_Context, the plugin's own or an embedder's, and its local devices.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CONTEXT_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CONTEXT_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "c_api.h"
#include "cuda_driver.h"

namespace gangway::tf {

inline bool SamePlace(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

// One of TensorFlow's logical devices. Several can be in one place.
struct Device {
  std::string name;
  DLDevice place;
  // For a GPU, a small tensor on it. Its address told the ordinal, and it is what `Fence` asks
  // about.
  HandlePtr probe;
  CudaDriver driver;  // for a GPU, the one that knows its memory

  bool is_gpu() const { return place.device_type == kDLCUDA; }
};

// In options.cc: a serialized ConfigProto, for a context that the plugin makes itself. The simple
// options override "config", whatever their order.
std::string MakeConfig(const gw_create_args& args);

class Context {
 public:
  static std::unique_ptr<Context> Create(const gw_create_args& args);

  TFE_Context* get() const { return context_; }
  // Whether it is an embedder's.
  bool adopted() const { return owned_ == nullptr; }

  // The host comes first.
  std::span<const Device> devices() const { return devices_; }
  const Device& host() const { return devices_.front(); }
  bool has_gpus() const { return devices_.back().is_gpu(); }
  // Whether two logical devices are in one place.
  bool has_aliases() const { return has_aliases_; }

  // The first device in `place`. Fails if there is none.
  const Device& DeviceAt(DLDevice place) const;
  // The device that holds a handle's bytes, or for a resource, the resource itself.
  const Device& HolderOf(TFE_TensorHandle* handle) const;
  // Whether a handle came from an op that ran on a GPU, wherever its bytes are.
  bool LabelledGpu(TFE_TensorHandle* handle) const;

  // Blocks until the work that TensorFlow has queued in `place` has finished.
  void Fence(DLDevice place) const;

  // Makes an op that runs synchronously, whatever executor the embedder uses.
  OpPtr NewOp(const std::string& name, const Device& device) const;
  // Gives a host tensor's buffer to another host device, or copies it to a GPU.
  HandlePtr CopyTo(TFE_TensorHandle* handle, const Device& device) const;
  // Waits for the ops that this thread has left on an embedder's asynchronous executor.
  void AwaitEmbedder() const;
  // TFE_Execute, but TensorFlow moves no input between devices. Afterwards the thread's placement
  // policy and CUDA context are as they were.
  void Execute(TFE_Op* op, const Device& device, TFE_TensorHandle** results, int* count,
               const CallStatus& status) const;

 private:
  using ExecutorPtr = std::unique_ptr<TFE_Executor, Deleter<TFE_DeleteExecutor>>;

  Context() = default;

  auto RunSynchronously() const;
  void Open(const gw_create_args& args);
  void ListDevices();
  void Locate(Device& gpu, std::span<const CudaDriver> drivers);
  const Device* Named(const char* name) const;

  // First, so that it outlives the executor and the probes.
  std::unique_ptr<TFE_Context, Deleter<TFE_DeleteContext>> owned_;
  TFE_Context* context_ = nullptr;
  ExecutorPtr synchronous_;  // only for an adopted context
  std::vector<Device> devices_;
  bool has_aliases_ = false;
};

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CONTEXT_H_
