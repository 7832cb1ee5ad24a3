// The CUDA devices behind the test-only PluggableDevice, and the driver that they are reached by.
//
// GANGWAY_TEST_DRIVER names the driver library: a path, or libcuda.so.1.
// GANGWAY_TEST_GPUS lists the CUDA ordinals that TensorFlow sees, in its order: with "1,0", its
// GPU:0 is CUDA device 1. The default is all of them, in the driver's order. Both are read once,
// when TensorFlow loads the module.
#ifndef GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_GPU_H_
#define GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_GPU_H_

#include <cuda.h>

#include <deque>
#include <mutex>
#include <vector>

#include "tensorflow/c/tf_status.h"

// cuda.h renames many of these to their _v2 forms. The members follow, and the quoted names do not.
#define GW_FOR_EACH_DRIVER_CALL(X) \
  X(cuCtxPopCurrent)               \
  X(cuCtxPushCurrent)              \
  X(cuDeviceGet)                   \
  X(cuDeviceGetCount)              \
  X(cuDevicePrimaryCtxRetain)      \
  X(cuEventCreate)                 \
  X(cuEventDestroy)                \
  X(cuEventQuery)                  \
  X(cuEventRecord)                 \
  X(cuEventSynchronize)            \
  X(cuGetErrorName)                \
  X(cuInit)                        \
  X(cuLaunchHostFunc)              \
  X(cuLaunchKernel)                \
  X(cuMemAlloc)                    \
  X(cuMemFreeAsync)                \
  X(cuMemGetInfo)                  \
  X(cuMemcpyAsync)                 \
  X(cuMemcpyDtoHAsync)             \
  X(cuMemcpyHtoDAsync)             \
  X(cuMemsetD8Async)               \
  X(cuModuleGetFunction)           \
  X(cuModuleLoadData)              \
  X(cuStreamCreate)                \
  X(cuStreamDestroy)               \
  X(cuStreamQuery)                 \
  X(cuStreamSynchronize)           \
  X(cuStreamWaitEvent)

namespace gangway::test_device {

struct Driver {
#define GW_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  GW_FOR_EACH_DRIVER_CALL(GW_DECLARE)
#undef GW_DECLARE
};

// Lives as long as the process, like TensorFlow's own streams and allocators.
struct Gpu {
  CUcontext context = nullptr;
  CUfunction add = nullptr;
  CUfunction mul = nullptr;
  CUstream housekeeping = nullptr;  // for frees and blocking copies

  std::mutex mutex;
  std::vector<CUstream> streams;  // TensorFlow's
};

// Empty, after a message on stderr, if the driver cannot be used. Exported, so that a test can
// hold TensorFlow's streams.
[[gnu::visibility("default")]] std::deque<Gpu>& Gpus();
// Valid if there is a Gpu.
const Driver& Cuda();

// Makes a GPU's context current for a scope.
class CurrentContext {
 public:
  explicit CurrentContext(const Gpu& gpu);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  bool pushed_;
};

// Returns whether `result` is a success, and describes it in `status` if not.
bool Check(CUresult result, TF_Status* status);

}  // namespace gangway::test_device

// What TensorFlow's SP_Stream points to.
struct SP_Stream_st {
  gangway::test_device::Gpu* gpu;
  CUstream stream;
};

#endif  // GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_GPU_H_
