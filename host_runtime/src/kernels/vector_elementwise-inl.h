// The elementwise kernels, for the instruction set that vector_kernels.cc is being compiled for.
#if defined(GANGWAY_HOST_RUNTIME_SRC_VECTOR_ELEMENTWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GANGWAY_HOST_RUNTIME_SRC_VECTOR_ELEMENTWISE_INL_H_
#undef GANGWAY_HOST_RUNTIME_SRC_VECTOR_ELEMENTWISE_INL_H_
#else
#define GANGWAY_HOST_RUNTIME_SRC_VECTOR_ELEMENTWISE_INL_H_
#endif

#include "host_runtime/internal/kernels/vector_kernels.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gangway::internal::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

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
    for (; i + kLanes <= count; i += kLanes) hn::StoreU(Compute<kOp>(d, a, b, i), d, out + i);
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

#endif  // GANGWAY_HOST_RUNTIME_SRC_VECTOR_ELEMENTWISE_INL_H_
