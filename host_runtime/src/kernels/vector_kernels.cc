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

// The elementwise kernels, for the instruction set that this is being compiled for.
HWY_BEFORE_NAMESPACE();
namespace gangway::internal::HWY_NAMESPACE {

template <ElementwiseOp kOp, typename D>
HWY_INLINE hn::Vec<D> Compute(D d, const float* a, const float* b, int64_t i) {
  const hn::Vec<D> x = hn::LoadU(d, a + i);
  if constexpr (kOp == ElementwiseOp::kAdd) {
    return hn::Add(x, hn::LoadU(d, b + i));
  } else if constexpr (kOp == ElementwiseOp::kMul) {
    return hn::Mul(x, hn::LoadU(d, b + i));
  } else if constexpr (kOp == ElementwiseOp::kRelu) {
    // On x86 this is the second operand unless the first is greater, flushed if the thread flushes.
    return hn::Max(hn::Zero(d), x);
  } else {
    return hn::IfThenZeroElse(hn::Le(x, hn::Zero(d)), x);
  }
}

template <ElementwiseOp kOp, bool kStreaming>
HWY_INLINE void ComputeAll(const float* a, const float* b, float* out, int64_t count) {
  const hn::ScalableTag<float> d;
  const hn::CappedTag<float, 1> one;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(d));
  int64_t i = 0;
  if constexpr (kStreaming) {
    for (; i < count && reinterpret_cast<uintptr_t>(out + i) % (kLanes * sizeof(float)) != 0; ++i) {
      hn::StoreU(Compute<kOp>(one, a, b, i), one, out + i);
    }
    for (; i + kLanes <= count; i += kLanes) hn::Stream(Compute<kOp>(d, a, b, i), d, out + i);
  } else {
    for (; i + kLanes <= count; i += kLanes) {
      Prefetch(reinterpret_cast<const char*>(out + i), kWriteAheadBytes);
      hn::StoreU(Compute<kOp>(d, a, b, i), d, out + i);
    }
  }
  for (; i < count; ++i) hn::StoreU(Compute<kOp>(one, a, b, i), one, out + i);
}

template <bool kStreaming>
void Elementwise(ElementwiseOp op, const float* a, const float* b, float* out, int64_t count) {
  switch (op) {
    case ElementwiseOp::kAdd:
      return ComputeAll<ElementwiseOp::kAdd, kStreaming>(a, b, out, count);
    case ElementwiseOp::kMul:
      return ComputeAll<ElementwiseOp::kMul, kStreaming>(a, b, out, count);
    case ElementwiseOp::kRelu:
      return ComputeAll<ElementwiseOp::kRelu, kStreaming>(a, b, out, count);
    case ElementwiseOp::kPositivePart:
      return ComputeAll<ElementwiseOp::kPositivePart, kStreaming>(a, b, out, count);
  }
}

}  // namespace gangway::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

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
