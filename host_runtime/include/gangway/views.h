// Views of dense tensors, on the host or a GPU. A view is built directly on its base's buffer: it
// allocates no memory, calls no driver, and is on its base's device. It keeps the buffer alive.
#ifndef GANGWAY_VIEWS_H_
#define GANGWAY_VIEWS_H_

#include <concepts>
#include <cstdint>

#include "absl/status/statusor.h"
#include "gangway/dense_tensor.h"

namespace gangway {
namespace internal {

absl::StatusOr<DenseTensor> Reshape(const DenseTensor& base, Dims shape);
absl::StatusOr<DenseTensor> Slice(const DenseTensor& base, size_t dim, int64_t start, int64_t count,
                                  int64_t step);
absl::StatusOr<DenseTensor> Permute(const DenseTensor& base, Dims order);
absl::StatusOr<DenseTensor> Broadcast(const DenseTensor& base, Dims shape);
absl::StatusOr<DenseTensor> Unfold(const DenseTensor& base, size_t dim, int64_t size, int64_t step);

template <typename T>
absl::StatusOr<T> Typed(absl::StatusOr<DenseTensor> view) {
  if constexpr (std::same_as<T, DenseTensor>) {
    return view;
  } else {
    if (!view.ok()) return std::move(view).status();
    return T::From(*std::move(view));
  }
}

}  // namespace internal

// The same elements in row-major order. Fails if the strides cannot express that.
template <std::derived_from<DenseTensor> T>
absl::StatusOr<T> Reshape(const T& base, Dims shape) {
  return internal::Typed<T>(internal::Reshape(base, shape));
}

// `count` positions of `dim`: `start`, `start + step`, and so on. A negative step goes backwards.
template <std::derived_from<DenseTensor> T>
absl::StatusOr<T> Slice(const T& base, size_t dim, int64_t start, int64_t count, int64_t step = 1) {
  return internal::Typed<T>(internal::Slice(base, dim, start, count, step));
}

// Dimension i of the view is dimension `order[i]` of the base.
template <std::derived_from<DenseTensor> T>
absl::StatusOr<T> Permute(const T& base, Dims order) {
  return internal::Typed<T>(internal::Permute(base, order));
}

// Repeats size-1 dimensions, and adds leading ones, as NumPy does.
template <std::derived_from<DenseTensor> T>
absl::StatusOr<T> Broadcast(const T& base, Dims shape) {
  return internal::Typed<T>(internal::Broadcast(base, shape));
}

// Windows of `size` along `dim`, `step` apart. A new last dimension runs through each window.
template <std::derived_from<DenseTensor> T>
absl::StatusOr<T> Unfold(const T& base, size_t dim, int64_t size, int64_t step) {
  return internal::Typed<T>(internal::Unfold(base, dim, size, step));
}

}  // namespace gangway

#endif  // GANGWAY_VIEWS_H_
