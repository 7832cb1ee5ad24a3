// Copies between any two layouts on the host, in tiles that suit the cache.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_STRIDED_COPY_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_STRIDED_COPY_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "cpu.h"

namespace gangway::internal {

using CopyDimensions = absl::InlinedVector<CopyDimension, 6>;

// Copies elements of `element` bytes. `dims` may come in any order, and none may be empty. `from`
// and `to` are where the first element is: they need no alignment, and the two sides must not
// overlap. Where the destination has two elements in one place, either may end up there.
void CopyStrided(const Cpu& cpu, const char* from, char* to, CopyDimensions dims, int64_t element);

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_STRIDED_COPY_H_
