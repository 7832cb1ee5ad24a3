// The kernel's entry point for hardware.
#include "elementwise.h"

extern "C" __global__ void ref_elementwise(const __grid_constant__ reference::Elementwise kernel) {
  kernel.Run(reference::PlainMemory{}, int64_t{blockIdx.x} * blockDim.x + threadIdx.x,
             int64_t{gridDim.x} * blockDim.x);
}
