// A Runtime with the plugin under check and no native kernel, and one device to try it on.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_BRIDGED_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_BRIDGED_H_

#include <memory>

#include "bridge/testing/conversion/specimen.h"
#include "tensors.h"

namespace gangway::testing {

inline TensorHandle HandleOf(const DenseTensor& tensor) { return Typed(tensor, tensor.device()); }

class Bridged {
 public:
  Bridged(const Subject& subject, Device device);
  Bridged(const Bridged&) = delete;
  Bridged& operator=(const Bridged&) = delete;
  // Waits for the device, and for its memory to be given back.
  ~Bridged();

  // The tensor as a dense one on the device.
  DenseTensor Dense(const TensorHandle& tensor, CopyPolicy copy = CopyPolicy::kIfNeeded) const {
    return Ok(DenseOn(*runtime, tensor, device, copy));
  }
  // A copy on the device, which is there when this returns.
  DenseTensor Put(const DenseHostTensor& tensor) const;
  // A vector of 0, 1, 2 and so on, in memory on the device whose owner `drops` counts.
  TensorHandle Lend(int64_t size, Drops& drops) const;
  DenseHostTensor Fetch(const TensorHandle& tensor) const;
  void Drain() const { Ok(runtime->Synchronize()); }
  // Throws Skip unless the plugin runs `op` on the device, given `arity` float32 matrices.
  void NeedKernel(const char* op, size_t arity) const;

  const Device device;
  const TensorType type;
  const Ref<Gpu> gpu;  // its own, so that all that it takes from the driver goes with it
  std::unique_ptr<Runtime> runtime;
};

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_BRIDGED_H_
