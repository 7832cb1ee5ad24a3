// The kernels' entry points for hardware.
#include "bodies.h"

namespace {

using gangway::kernels::Bytes16;

struct HardwareBlock {
  __device__ int64_t index() const { return blockIdx.x; }
  template <typename Function>
  GW_DEVICE void Threads(const Function& function) const {
    function(static_cast<int>(threadIdx.x));
  }
  __device__ void Barrier() const { __syncthreads(); }
  __device__ Bytes16* shared() const {
    __shared__ Bytes16 memory[gangway::kernels::kSharedBytes / sizeof(Bytes16)];
    return memory;
  }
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

#define GW_DEFINE_KERNEL(symbol, Body)                                          \
  extern "C" __global__ void __launch_bounds__(gangway::kernels::kBlockThreads) \
      symbol(const __grid_constant__ Body::Args args) {                         \
    Body::Run(HardwareBlock{}, args);                                           \
  }
GW_FOR_EACH_KERNEL(GW_DEFINE_KERNEL)
