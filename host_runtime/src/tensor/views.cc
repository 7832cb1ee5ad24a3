#include "gangway/views.h"

#include <algorithm>
#include <ranges>

#include "host_runtime/internal/base/status.h"
#include "llvm/Support/MathExtras.h"

namespace gangway::internal {
namespace {

using DimVector = absl::InlinedVector<int64_t, 6>;

DimVector Copy(Dims dims) { return {dims.begin(), dims.end()}; }

template <typename... Parts>
absl::Status Refuse(std::string_view verb, const DenseTensor& base, const Parts&... why) {
  return InvalidArgument("cannot ", verb, " ", base.dtype(), ToString(base.shape()), " on ",
                         base.device(), ": ", why...);
}

// `offset` counts elements from the base's first.
absl::StatusOr<DenseTensor> View(const DenseTensor& base, Dims shape, Dims strides,
                                 int64_t offset = 0) {
  GW_ASSIGN_OR_RETURN(Layout layout, Layout::Strided(shape, strides));
  const int64_t bits = layout.num_elements() == 0 ? 0 : offset * BitWidth(base.dtype());
  if (bits % 8 != 0) return Refuse("view", base, "it is packed, and the view starts inside a byte");
  return DenseTensor::Create(base.buffer(), base.dtype(), std::move(layout),
                             base.byte_offset() + bits / 8);
}

// A stride that addresses nothing may be any number, so a product that overflows does not matter.
int64_t Scale(int64_t stride, int64_t factor) {
  return llvm::MulOverflow(stride, factor, stride) ? 0 : stride;
}

}  // namespace

absl::StatusOr<DenseTensor> Reshape(const DenseTensor& base, Dims shape) {
  GW_ASSIGN_OR_RETURN(const Layout compact, Layout::Compact(shape));
  if (compact.num_elements() != base.num_elements()) {
    return Refuse("reshape", base, ToString(shape), " has another number of elements");
  }
  if (base.layout().is_compact()) return View(base, shape, compact.strides());

  // From the inside out, each new dimension is cut from a run of evenly spaced elements.
  DimVector strides(shape.size());
  size_t next = base.shape().size();
  int64_t run = 1;
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    while (run % shape[dim] != 0) {
      if (base.shape()[--next] == 1) continue;
      if (run == 1) stride = base.strides()[next];
      if (base.strides()[next] != Scale(stride, run)) {
        return Refuse("reshape", base, "no view of strides ", ToString(base.strides()),
                      " has shape ", ToString(shape), ". Copy it first.");
      }
      run *= base.shape()[next];
    }
    strides[dim] = stride;
    stride = Scale(stride, shape[dim]);
    run /= shape[dim];
  }
  return View(base, shape, strides);
}

absl::StatusOr<DenseTensor> Slice(const DenseTensor& base, size_t dim, int64_t start, int64_t count,
                                  int64_t step) {
  if (dim >= base.shape().size()) return Refuse("slice", base, "it has no dimension ", dim);
  const int64_t size = base.shape()[dim];
  const auto inside = [&](int64_t position) { return position >= 0 && position < size; };
  int64_t last = 0;
  if (count < 0 || step == 0 ||
      (count > 0 && (llvm::MulOverflow(count - 1, step, last) ||
                     llvm::AddOverflow(start, last, last) || !inside(start) || !inside(last)))) {
    return Refuse("slice", base, count, " positions from ", start, " in steps of ", step,
                  " do not lie in dimension ", dim);
  }
  DimVector shape = Copy(base.shape());
  DimVector strides = Copy(base.strides());
  shape[dim] = count;
  strides[dim] = Scale(strides[dim], step);
  return View(base, shape, strides, Scale(base.strides()[dim], start));
}

absl::StatusOr<DenseTensor> Permute(const DenseTensor& base, Dims order) {
  const int64_t rank = std::ssize(base.shape());
  if (!std::ranges::is_permutation(order, std::views::iota(int64_t{0}, rank))) {
    return Refuse("permute", base, ToString(order), " does not list each dimension once");
  }
  DimVector shape;
  DimVector strides;
  for (const int64_t dim : order) {
    shape.push_back(base.shape()[dim]);
    strides.push_back(base.strides()[dim]);
  }
  return View(base, shape, strides);
}

absl::StatusOr<DenseTensor> Broadcast(const DenseTensor& base, Dims shape) {
  const size_t rank = base.shape().size();
  if (shape.size() < rank) return Refuse("broadcast", base, ToString(shape), " has a lower rank");
  DimVector strides(shape.size(), 0);
  for (size_t dim = 0; dim < rank; ++dim) {
    const size_t to = dim + shape.size() - rank;
    if (shape[to] == base.shape()[dim]) {
      strides[to] = base.strides()[dim];
    } else if (base.shape()[dim] != 1) {
      return Refuse("broadcast", base, "only sizes of 1 can grow to ", ToString(shape));
    }
  }
  return View(base, shape, strides);
}

absl::StatusOr<DenseTensor> Unfold(const DenseTensor& base, size_t dim, int64_t size,
                                   int64_t step) {
  if (dim >= base.shape().size()) return Refuse("unfold", base, "it has no dimension ", dim);
  if (size < 0 || size > base.shape()[dim] || step <= 0) {
    return Refuse("unfold", base, "dimension ", dim, " has no windows of ", size, " in steps of ",
                  step);
  }
  DimVector shape = Copy(base.shape());
  DimVector strides = Copy(base.strides());
  shape.push_back(size);
  strides.push_back(base.strides()[dim]);
  if (llvm::AddOverflow((shape[dim] - size) / step, int64_t{1}, shape[dim])) {
    return Refuse("unfold", base, "it has more windows than 64 bits count");
  }
  strides[dim] = Scale(strides[dim], step);
  return View(base, shape, strides);
}

}  // namespace gangway::internal
