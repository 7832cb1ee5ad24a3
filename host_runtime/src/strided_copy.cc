#include "strided_copy.h"

#include <algorithm>
#include <cstring>

namespace gangway::internal {
namespace {

using Dimension = CopyPlan::Dimension;

CopyPlan MakePlan(const DenseTensor& from, const Layout& to_layout, uintptr_t to_address) {
  CopyPlan plan;
  const auto total = static_cast<int64_t>(from.size_bytes());
  // Work from the inside out, starting with the bytes of one element.
  const bool flat = from.layout().is_compact() && to_layout.is_compact();
  const int64_t element = BitWidth(from.dtype()) / 8;
  plan.dims.push_back({flat ? total : element, 1, 1});
  for (size_t dim = flat ? 0 : to_layout.rank(); dim-- > 0;) {
    if (from.shape()[dim] == 1) continue;
    const Dimension outer = {from.shape()[dim], from.strides()[dim] * element,
                             to_layout.strides()[dim] * element};
    Dimension& inner = plan.dims.back();
    if (outer.from_stride == inner.size * inner.from_stride &&
        outer.to_stride == inner.size * inner.to_stride) {
      inner.size *= outer.size;
    } else {
      plan.dims.push_back(outer);
    }
  }

  uintptr_t bits = 16 | reinterpret_cast<uintptr_t>(from.data()) | to_address | plan.dims[0].size;
  for (size_t dim = 1; dim < plan.dims.size(); ++dim) {
    bits |= plan.dims[dim].from_stride | plan.dims[dim].to_stride;
  }
  plan.unit = static_cast<int64_t>(bits & -bits);
  plan.count = total / plan.unit;
  plan.dims[0] = {plan.dims[0].size / plan.unit, plan.unit, plan.unit};
  if (plan.dims[0].size == 1 && plan.dims.size() > 1) plan.dims.erase(plan.dims.begin());
  std::ranges::reverse(plan.dims);
  return plan;
}

template <int64_t kUnit>
void CopyRow(const char* from, char* to, const Dimension& row, int64_t n) {
  if (row.from_stride == kUnit && row.to_stride == kUnit) {
    std::memcpy(to, from, n * kUnit);
    return;
  }
  const int64_t from_stride = row.from_stride;
  const int64_t to_stride = row.to_stride;
  for (int64_t i = 0; i < n; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, kUnit);
}

auto* RowCopier(int64_t unit) {
  switch (unit) {
    case 1:
      return &CopyRow<1>;
    case 2:
      return &CopyRow<2>;
    case 4:
      return &CopyRow<4>;
    case 8:
      return &CopyRow<8>;
    default:
      return &CopyRow<16>;
  }
}

}  // namespace

CopyPlan CopyPlan::Between(const DenseTensor& from, const DenseTensor& to) {
  return MakePlan(from, to.layout(), reinterpret_cast<uintptr_t>(to.data()));
}

CopyPlan CopyPlan::Gather(const DenseTensor& from) {
  return MakePlan(from, *Layout::Compact(from.shape()), 0);
}

void CopyPlan::Run(const void* from, void* to, int64_t first, int64_t n) const {
  if (n == 0) return;
  absl::InlinedVector<int64_t, 6> index(dims.size());
  int64_t from_offset = 0;
  int64_t to_offset = 0;
  const auto step = [&](size_t dim, int64_t by) {
    index[dim] += by;
    from_offset += by * dims[dim].from_stride;
    to_offset += by * dims[dim].to_stride;
  };
  for (size_t dim = dims.size(); dim-- > 0; first /= dims[dim].size)
    step(dim, first % dims[dim].size);

  const auto copy_row = RowCopier(unit);
  const size_t last = dims.size() - 1;
  while (true) {
    const int64_t length = std::min(n, dims[last].size - index[last]);
    copy_row(static_cast<const char*>(from) + from_offset, static_cast<char*>(to) + to_offset,
             dims[last], length);
    n -= length;
    if (n == 0) return;
    size_t dim = last;
    do {
      step(dim, -index[dim]);
      --dim;
    } while (index[dim] + 1 == dims[dim].size);
    step(dim, 1);
  }
}

}  // namespace gangway::internal
