// A dense tensor's shape and strides. A Layout is valid by construction: its sizes are
// non-negative, and neither its element count nor any offset overflows.
#ifndef GANGWAY_LAYOUT_H_
#define GANGWAY_LAYOUT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gangway/ref.h"

namespace gangway {

using Dims = absl::Span<const int64_t>;

class Layout {
 public:
  static constexpr size_t kMaxRank = 254;

  // Rank 0: one element.
  Layout() = default;
  // Row-major, with no gaps.
  static absl::StatusOr<Layout> Compact(Dims shape);
  // Strides count elements, and may be zero or negative.
  static absl::StatusOr<Layout> Strided(Dims shape, Dims strides);

  size_t rank() const { return rank_; }
  Dims shape() const { return {dims(), rank()}; }
  Dims strides() const { return {dims() + rank(), rank()}; }
  int64_t num_elements() const { return num_elements_; }

  // The elements lie at offsets in [begin, end) from the first one. Both are 0 if there are none.
  int64_t begin_offset() const { return begin_offset_; }
  int64_t end_offset() const { return end_offset_; }

  // These ignore the strides that address nothing: those of size-1 dimensions and empty tensors.
  bool is_compact() const { return is_compact_; }
  bool has_negative_stride() const { return begin_offset_ < 0; }

  Layout(internal::Trusted key, Dims shape, int64_t num_elements);

 private:
  static constexpr size_t kInlineRank = 4;

  // The shape, then the strides.
  const int64_t* dims() const { return rank_ <= kInlineRank ? few_dims_.data() : many_dims_.get(); }
  absl::Status SetStrides(Dims strides);

  std::array<int64_t, 2 * kInlineRank> few_dims_{};
  std::shared_ptr<const int64_t[]> many_dims_;
  int64_t num_elements_ = 1;
  int64_t begin_offset_ = 0;
  int64_t end_offset_ = 1;
  uint8_t rank_ = 0;
  bool is_compact_ = true;
};

namespace internal {

// `a == b`, with no call of memcmp for a handful of numbers.
inline bool SameDims(Dims a, Dims b) {
  if (a.size() != b.size()) return false;
  for (size_t dim = 0; dim < a.size(); ++dim) {
    if (a[dim] != b[dim]) return false;
  }
  return true;
}

}  // namespace internal

// "[2,3]".
std::string ToString(Dims dims);

}  // namespace gangway

#endif  // GANGWAY_LAYOUT_H_
