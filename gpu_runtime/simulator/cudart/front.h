// The CUDA runtime API on the simulator's driver API, to be preloaded in place of NVIDIA's runtime.
//
// The two APIs have the same handles, flags and error numbers, so most calls only forward.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_CUDART_FRONT_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_CUDART_FRONT_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace gangway::cudart {

// Notes a failure as the thread's last error.
cudaError_t Finish(CUresult result);

// Initialises the driver, the first time.
CUresult Start();
// That, and makes the primary context of device 0 current if the thread has none.
CUresult StartOnDevice();

// A call that needs no context, and one that does.
template <typename Function, typename... Args>
cudaError_t Ask(Function function, Args... args) {
  const CUresult started = Start();
  return Finish(started == CUDA_SUCCESS ? function(args...) : started);
}
template <typename Function, typename... Args>
cudaError_t Run(Function function, Args... args) {
  const CUresult started = StartOnDevice();
  return Finish(started == CUDA_SUCCESS ? function(args...) : started);
}

// Retains the device's primary context the first time, for good.
CUresult PrimaryContext(int device, CUcontext* context);
// That of the current context, or 0.
CUresult CurrentDevice(int* device);

inline CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline CUdeviceptr* AddressOut(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace gangway::cudart

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_CUDART_FRONT_H_
