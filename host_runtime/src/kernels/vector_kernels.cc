// Highway includes this file again for each instruction set. Only its headers are used, so the
// library needs no libhwy to load.
#include "host_runtime/internal/kernels/vector_kernels.h"

// These kernels wait for memory, which AVX2 already saturates, and every set adds to the build.
#ifdef HWY_WANT_SSSE3
#define HWY_DISABLED_TARGETS (HWY_SSE4 | (HWY_AVX2 - 1))
#else
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX2 - 1))
#endif
// So that AVX2 is all that there is to ask the CPU about.
#define HWY_DISABLE_BMI2_FMA
#define HWY_DISABLE_F16C
#define HWY_DISABLE_PCLMUL_AES
#define HWY_HEADER_ONLY

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host_runtime/src/kernels/vector_kernels.cc"
#include "hwy/foreach_target.h"
// The order matters.
#include "hwy/highway.h"
#include "vector_copy-inl.h"
#include "vector_elementwise-inl.h"

namespace gangway::internal::HWY_NAMESPACE {

constexpr VectorKernels KernelsNamed(const char* name) {
  return {name, CopyTile, Elementwise<false>, StreamRows, Elementwise<true>, hwy::FlushStream};
}

}  // namespace gangway::internal::HWY_NAMESPACE

#if HWY_ONCE
namespace gangway::internal {

std::span<const VectorKernels> SupportedVectorKernels() {
  static constexpr VectorKernels kAll[] = {
#if HWY_TARGETS & HWY_AVX2
      N_AVX2::KernelsNamed("AVX2"),
#endif
      HWY_STATIC_DISPATCH(KernelsNamed)("baseline"),
  };
#if HWY_TARGETS & HWY_AVX2
  __builtin_cpu_init();  // a static initialiser may be the caller
  if (!__builtin_cpu_supports("avx2")) return std::span(kAll).subspan(1);
#endif
  return kAll;
}

}  // namespace gangway::internal
#endif
