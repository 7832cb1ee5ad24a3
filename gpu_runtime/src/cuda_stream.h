// Streams and events on the CUDA driver.
#ifndef GANGWAY_GPU_RUNTIME_SRC_CUDA_STREAM_H_
#define GANGWAY_GPU_RUNTIME_SRC_CUDA_STREAM_H_

#include <memory>

#include "cuda_context.h"

namespace gangway::internal {

absl::StatusOr<Ref<Stream>> CreateCudaStream(const Ref<CudaContext>& context);
absl::StatusOr<Ref<Stream>> AdoptCudaStream(const Ref<CudaContext>& context, CUstream stream,
                                            std::shared_ptr<void> owner);

inline CUstream Native(const Stream& stream) { return static_cast<CUstream>(stream.native()); }

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_CUDA_STREAM_H_
