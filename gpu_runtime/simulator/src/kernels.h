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
#include "operation.h"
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

class Launch {
 public:
  // Copies the parameters.
  Launch(std::shared_ptr<const Kernel> kernel, int device, int64_t threads, void* const* params);

  // Runs the threads in turn, without the lock. A fault stops them and poisons the context.
  void Run(const OperationPtr& operation, Lock& lock) const;

 private:
  // Aligned enough for any parameter, tensor maps included.
  struct alignas(128) Block {
    std::byte bytes[128];
  };

  std::shared_ptr<const Kernel> kernel_;
  int device_;
  int64_t threads_;
  std::vector<std::vector<Block>> params_;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_KERNELS_H_
