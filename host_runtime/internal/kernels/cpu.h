// What the host's kernels run on.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_CPU_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_CPU_H_

#include <cstdint>

#include "parallel.h"
#include "vector_kernels.h"

namespace gangway::internal {

// By default, the calling thread alone, with the widest vectors that it has.
struct Cpu {
  Team team;
  const VectorKernels* vectors = SupportedVectorKernels().data();
  // The least output that a thread takes on at a time.
  int64_t grain_bytes = int64_t{128} << 10;
  // What a kernel reads and writes will not stay in the cache if it is this much. It then writes
  // straight to memory, which saves reading each line before overwriting it.
  int64_t streaming_bytes = int64_t{32} << 20;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_CPU_H_
