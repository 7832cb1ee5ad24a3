// Kernels' host bodies, and running one launch with every access checked.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_KERNELS_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "gangway/simulator.h"
#include "scheduler.h"

namespace gangway::simulator {

// The limits of a launch, as on hardware.
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr int kMaxBlockZ = 64;
inline constexpr int kMaxGridX = INT32_MAX;
inline constexpr int kMaxGridYZ = 65535;
inline constexpr size_t kMaxParamSize = 32764;

struct Kernel {
  std::string name;
  gw_sim_kernel_body body;
  std::vector<size_t> param_sizes;
};

using KernelMap = std::map<std::string, std::shared_ptr<const Kernel>>;

// Gangway's own kernels, by name.
KernelMap BuiltInKernels();

// Copies the parameters. The task runs the threads in turn, without the lock. A fault stops them
// and poisons the context.
Task Launch(const Kernel& kernel, int device, int64_t threads, void* const* params);

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_KERNELS_H_
