#include "elementwise.h"

// The loader picks a clone before a sanitizer's runtime is up, which crashes ThreadSanitizer.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define GW_FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define GW_FOR_EACH_CPU
#endif

namespace gangway::internal {

GW_FOR_EACH_CPU
void RunElementwise(ElementwiseOp op, const float* a, const float* b, float* out, int64_t count) {
  switch (op) {
    case ElementwiseOp::kAdd:  // NOLINT(bugprone-branch-clone): it cannot see past a pragma
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
      break;
    case ElementwiseOp::kMul:
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = a[i] * b[i];
      break;
    case ElementwiseOp::kRelu:
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = a[i] < 0 ? 0 : a[i];  // NaN stays NaN
      break;
  }
}

}  // namespace gangway::internal
