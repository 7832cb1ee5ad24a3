// The CUDA driver's entry points, looked up in whichever driver Gangway uses.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_DRIVER_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_DRIVER_H_

#include <cuda.h>

#define REF_FOR_EACH_ENTRY_POINT(X) \
  X(cuGetErrorName)                 \
  X(cuInit)                         \
  X(cuDeviceGet)                    \
  X(cuDeviceGetCount)               \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDevicePrimaryCtxRelease)      \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamSynchronize)            \
  X(cuStreamWaitEvent)              \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventRecord)                  \
  X(cuMemAllocAsync)                \
  X(cuMemFreeAsync)                 \
  X(cuModuleLoadData)               \
  X(cuModuleUnload)                 \
  X(cuModuleGetFunction)            \
  X(cuLaunchKernel)

namespace reference {

inline constexpr char kKernelName[] = "ref_elementwise";

struct Driver {
  // Looks every entry point up. If the driver is the simulator, also gives it the kernel's body.
  explicit Driver(void* get_proc_address);

  // Fails unless `result` is a success. `action` completes "cannot ...".
  void Check(CUresult result, const char* action) const;

#define REF_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  REF_FOR_EACH_ENTRY_POINT(REF_DECLARE)
#undef REF_DECLARE
};

}  // namespace reference

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_DRIVER_H_
