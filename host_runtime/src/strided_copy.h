// Copies between any two layouts of one shape. The plan is shared by the host and the GPU.
#ifndef GANGWAY_HOST_RUNTIME_SRC_STRIDED_COPY_H_
#define GANGWAY_HOST_RUNTIME_SRC_STRIDED_COPY_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "gangway/dense_tensor.h"

namespace gangway::internal {

// A copy reduced to its simplest form: size-1 dimensions dropped, neighbours merged where both
// sides allow, and elements regrouped into the widest unit that both sides are aligned to.
struct CopyPlan {
  struct Dimension {
    int64_t size;
    int64_t from_stride;  // in bytes
    int64_t to_stride;
  };

  // Between two tensors of one dtype and shape.
  static CopyPlan Between(const DenseTensor& from, const DenseTensor& to);
  // From a tensor to compact memory. A GPU needs that to be 16-byte aligned.
  static CopyPlan Gather(const DenseTensor& from);

  // Copies units `first` to `first + n` on the host. `from` and `to` are where unit 0 is.
  void Run(const void* from, void* to, int64_t first, int64_t n) const;

  bool contiguous() const {
    return dims.size() == 1 && dims[0].from_stride == unit && dims[0].to_stride == unit;
  }

  absl::InlinedVector<Dimension, 6> dims;  // outermost first, and never empty
  int64_t unit = 1;                        // 1, 2, 4, 8 or 16 bytes
  int64_t count = 0;                       // of units
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_STRIDED_COPY_H_
