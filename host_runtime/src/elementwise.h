// The native float32 kernels for the host.
#ifndef GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_
#define GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_

#include <cstdint>

#include "cpu.h"

namespace gangway::internal {

void RunLargeElementwise(const Cpu& cpu, ElementwiseOp op, const float* a, const float* b,
                         float* out, int64_t count);

// Computes `count` elements. `out` may be `a` or `b`, but must not otherwise overlap them. A unary
// op ignores `b`.
inline void RunElementwise(const Cpu& cpu, ElementwiseOp op, const float* a, const float* b,
                           float* out, int64_t count) {
  if (count * int64_t{sizeof(float)} > cpu.grain_bytes) [[unlikely]] {
    return RunLargeElementwise(cpu, op, a, b, out, count);
  }
  cpu.vectors->elementwise(op, a, b, out, count);
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_
