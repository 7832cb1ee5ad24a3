// A GPU, as the reference runtime uses it: one stream of its own, which exchanges events with its
// callers' streams so that the host never waits. gpu.cc implements it; a build without CUDA has
// no_gpu.cc instead.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_GPU_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_GPU_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "elementwise.h"
#include "tensor.h"

namespace reference {

// Thread-safe. Every call leaves the thread's CUDA context as it was. `stream` is a CUstream.
class Gpu {
 public:
  virtual ~Gpu() = default;

  // The memory is allocated and freed in the order of our stream, and keeps this object alive.
  virtual std::shared_ptr<Allocation> Allocate(size_t size) = 0;
  // Runs `kernel` on our stream, after the work now on `stream` and before any that comes later.
  virtual void Launch(const Elementwise& kernel, void* stream) = 0;
  // Makes `stream` wait for ours.
  virtual void Fence(void* stream) = 0;
  // Makes our stream wait for `stream`.
  virtual void Follow(void* stream) = 0;
};

// Every GPU of the driver that `get_proc_address` belongs to, by ordinal; none if it is null. A GPU
// holds no driver resources until its first use.
std::vector<std::shared_ptr<Gpu>> FindGpus(void* get_proc_address);

}  // namespace reference

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_GPU_H_
