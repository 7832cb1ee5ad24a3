// A copy between any two layouts of one shape, which the host or a GPU can run whole or in parts.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_COPY_PLAN_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_COPY_PLAN_H_

#include <cstdint>

#include "gangway/dense_tensor.h"
#include "strided_copy.h"

namespace gangway::internal {

// A copy reduced to its simplest form: size-1 dimensions dropped, neighbours merged where both
// sides allow, and elements regrouped into the widest unit that both sides are aligned to.
struct CopyPlan {
  using Dimension = CopyDimension;

  // Between two tensors of one dtype and shape.
  static CopyPlan Between(const DenseTensor& from, const DenseTensor& to);
  // From a tensor to compact memory. A GPU needs that to be 16-byte aligned.
  static CopyPlan Gather(const DenseTensor& from);

  // Copies units `first` to `first + n` on the host. `from` and `to` are where unit 0 is.
  void Run(const Cpu& cpu, const void* from, void* to, int64_t first, int64_t n) const;

  bool contiguous() const {
    return dims.size() == 1 && dims[0].from_stride == unit && dims[0].to_stride == unit;
  }

  CopyDimensions dims;  // outermost first, and never empty
  int64_t unit = 1;     // 1, 2, 4, 8 or 16 bytes
  int64_t count = 0;    // of units
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_COPY_PLAN_H_
