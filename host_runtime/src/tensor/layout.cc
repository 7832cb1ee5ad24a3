#include "gangway/layout.h"

#include <algorithm>

#include "host_runtime/internal/base/status.h"
#include "llvm/Support/MathExtras.h"

namespace gangway {
namespace {

using internal::InvalidArgument;

// Sizes of 0 count as 1 in the overflow check, so that an empty tensor's strides fit too.
absl::StatusOr<int64_t> CountElements(Dims shape) {
  if (shape.size() > Layout::kMaxRank) {
    return InvalidArgument("rank ", shape.size(), " is above the limit of ", Layout::kMaxRank);
  }
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) return InvalidArgument("shape ", ToString(shape), " has a negative size");
    empty |= size == 0;
    if (llvm::MulOverflow(count, std::max<int64_t>(size, 1), count)) {
      return InvalidArgument("shape ", ToString(shape), " has more elements than 64 bits count");
    }
  }
  return empty ? 0 : count;
}

[[gnu::noinline]] std::shared_ptr<int64_t[]> MakeDims(size_t count) {
  return std::make_shared<int64_t[]>(count);
}

}  // namespace

absl::StatusOr<Layout> Layout::Compact(Dims shape) {
  GW_ASSIGN_OR_RETURN(const int64_t count, CountElements(shape));
  return absl::StatusOr<Layout>(absl::in_place, internal::Trusted(), shape, count);
}

Layout::Layout(internal::Trusted /*key*/, Dims shape, int64_t num_elements)
    : num_elements_(num_elements), end_offset_(num_elements), rank_(shape.size()) {
  if (rank_ > kInlineRank) [[unlikely]] {
    many_dims_ = MakeDims(2 * shape.size());
  }
  auto* dims = const_cast<int64_t*>(this->dims());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    dims[dim] = shape[dim];
    dims[shape.size() + dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
}

absl::StatusOr<Layout> Layout::Strided(Dims shape, Dims strides) {
  absl::StatusOr<Layout> result = Compact(shape);
  // Most strides are those already.
  if (!result.ok() || internal::SameDims(result->strides(), strides)) [[likely]] {
    return result;
  }
  if (absl::Status status = result->SetStrides(strides); !status.ok()) result = std::move(status);
  return result;
}

[[gnu::noinline]] absl::Status Layout::SetStrides(Dims strides) {
  const Dims shape = this->shape();
  if (shape.size() != strides.size()) {
    return InvalidArgument("shape ", ToString(shape), " and strides ", ToString(strides),
                           " differ in rank");
  }
  auto* own_strides = const_cast<int64_t*>(dims()) + shape.size();
  if (num_elements_ != 0) {
    end_offset_ = 1;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      is_compact_ &= shape[dim] == 1 || strides[dim] == own_strides[dim];
      int64_t reach = 0;
      int64_t& bound = strides[dim] < 0 ? begin_offset_ : end_offset_;
      if (llvm::MulOverflow(shape[dim] - 1, strides[dim], reach) ||
          llvm::AddOverflow(bound, reach, bound)) {
        return InvalidArgument("shape ", ToString(shape), " with strides ", ToString(strides),
                               " reaches further than 64 bits count");
      }
    }
  }
  for (size_t dim = 0; dim < shape.size(); ++dim) own_strides[dim] = strides[dim];
  return absl::OkStatus();
}

[[gnu::cold, gnu::noinline]] std::string ToString(Dims dims) {
  return internal::Cat("[", internal::Join(dims, ","), "]");
}

}  // namespace gangway
