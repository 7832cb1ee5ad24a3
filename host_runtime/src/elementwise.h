// The native float32 kernels for the host.
#ifndef GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_
#define GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_

#include <cstdint>

namespace gangway::internal {

enum class ElementwiseOp : uint8_t { kAdd, kMul, kRelu };

// Computes `count` elements with the widest vectors that this CPU has. `out` may be `a` or `b`, but
// must not otherwise overlap them. A unary op ignores `b`.
void RunElementwise(ElementwiseOp op, const float* a, const float* b, float* out, int64_t count);

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_ELEMENTWISE_H_
