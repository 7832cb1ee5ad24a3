// The innermost loops of the host's kernels, compiled once for each instruction set.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_VECTOR_KERNELS_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_VECTOR_KERNELS_H_

#include <cstdint>
#include <span>

namespace gangway::internal {

inline constexpr int64_t kCacheLineBytes = 64;
inline constexpr int64_t kLargestElement = 127;

// Of -0, kRelu gives -0 and kPositivePart gives +0. Both pass NaN on.
enum class ElementwiseOp : uint8_t { kAdd, kMul, kRelu, kPositivePart };

constexpr bool IsUnary(ElementwiseOp op) { return op >= ElementwiseOp::kRelu; }

// One dimension of a copy.
struct CopyDimension {
  int64_t size;
  int64_t from_stride;  // in bytes
  int64_t to_stride;
};

// Two dimensions of a copy. Neither side need be aligned, and the two must not overlap.
struct Tile {
  const char* from;
  char* to;
  CopyDimension rows;
  CopyDimension columns;
  int64_t element;  // in bytes: any number up to kLargestElement
};

struct VectorKernels {
  using Elementwise = void (*)(ElementwiseOp op, const float* a, const float* b, float* out,
                               int64_t count);

  const char* name;
  // It may read the bytes between the source's elements, but none before or after them.
  void (*copy)(const Tile& tile);
  Elementwise elementwise;

  // These write past the cache. Other threads are sure to see that only after `end_streaming`.
  void (*stream_rows)(const Tile& tile);  // each row is contiguous on both sides
  Elementwise stream_elementwise;
  void (*end_streaming)();
};

// Those that this CPU can run, best first. There is always one.
std::span<const VectorKernels> SupportedVectorKernels();

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_VECTOR_KERNELS_H_
