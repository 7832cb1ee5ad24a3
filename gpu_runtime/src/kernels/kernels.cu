// The kernels' entry points for hardware.
#include "bodies.h"

namespace {

struct HardwareThread {
  __device__ int64_t index() const { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
  __device__ int64_t count() const { return int64_t{gridDim.x} * blockDim.x; }
  template <typename T>
  __device__ T Load(const T* address) const {
    return *address;
  }
  template <typename T>
  __device__ void Store(T* address, T value) const {
    *address = value;
  }
};

}  // namespace

#define GW_DEFINE_KERNEL(symbol, Body)                                         \
  extern "C" __global__ void symbol(const __grid_constant__ Body::Args args) { \
    Body::Run(HardwareThread{}, args);                                         \
  }
GW_FOR_EACH_KERNEL(GW_DEFINE_KERNEL)
