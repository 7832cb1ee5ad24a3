// A copy between any two layouts of one shape, which the host or a GPU can run whole or in parts.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_COPY_PLAN_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_COPY_PLAN_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "cpu.h"
#include "gangway/dense_tensor.h"

namespace gangway::internal {

using CopyDimensions = absl::InlinedVector<CopyDimension, 6>;

// Adds `outer` to `dims`, which are innermost first. It merges with the last if both sides allow.
void AppendMerged(CopyDimensions& dims, const CopyDimension& outer);

// Copies elements of `element` bytes. `dims` may come in any order, and none may be empty. `from`
// and `to` are where the first element is: they need no alignment, and the two sides must not
// overlap. Where the destination has two elements in one place, either may end up there.
void CopyStrided(const Cpu& cpu, const char* from, char* to, CopyDimensions dims, int64_t element);

// A copy reduced to its simplest form: size-1 dimensions dropped, neighbours merged where both
// sides allow, and elements regrouped into the widest unit that both sides are aligned to.
struct CopyPlan {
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
