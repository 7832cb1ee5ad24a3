// The native float32 kernels for the host.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_ELEMENTWISE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_ELEMENTWISE_H_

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

// TensorFlow's relu of -0 is +0 in each whole vector of eight, and -0 in what is left over. This is
// how many elements get the first.
inline int64_t UnsignedZeros(ElementwiseOp op, int64_t count) {
  return op == ElementwiseOp::kRelu ? count / 8 * 8 : 0;
}

// RunElementwise, with the bits that TensorFlow's kernels give for denormals and the sign of zero.
void RunAsTensorFlow(const Cpu& cpu, ElementwiseOp op, const float* a, const float* b, float* out,
                     int64_t count);

// A built-in kernel: an op, and whose results it gives for special values.
struct Arithmetic {
  void Run(const Cpu& cpu, const float* a, const float* b, float* out, int64_t count) const {
    (as_tensorflow ? RunAsTensorFlow : RunElementwise)(cpu, op, a, b, out, count);
  }

  ElementwiseOp op;
  bool as_tensorflow = false;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_ELEMENTWISE_H_
