// Device, managed and pinned memory from the CUDA driver.
#ifndef GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_
#define GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_

#include "cuda_context.h"

namespace gangway::internal {

// `kind` is anything but pageable. Pinned memory can be used from every device.
Ref<Allocator> MakeCudaAllocator(Ref<CudaContext> context, MemoryKind kind);

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_CUDA_ALLOCATOR_H_
