#include "host_runtime/internal/kernels/copy_plan.h"

#include <algorithm>
#include <cstring>

namespace gangway::internal {
namespace {

CopyPlan MakePlan(const DenseTensor& from, const Layout& to_layout, uintptr_t to_address) {
  CopyPlan plan;
  const auto total = static_cast<int64_t>(from.size_bytes());
  // Work from the inside out, starting with the bytes of one element.
  const bool flat = from.layout().is_compact() && to_layout.is_compact();
  const int64_t element = BitWidth(from.dtype()) / 8;
  plan.dims.push_back({flat ? total : element, 1, 1});
  for (size_t dim = flat ? 0 : to_layout.rank(); dim-- > 0;) {
    if (from.shape()[dim] == 1) continue;
    AppendMerged(plan.dims, {from.shape()[dim], from.strides()[dim] * element,
                             to_layout.strides()[dim] * element});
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

}  // namespace

void AppendMerged(CopyDimensions& dims, const CopyDimension& outer) {
  CopyDimension& inner = dims.back();
  if (outer.from_stride == inner.size * inner.from_stride &&
      outer.to_stride == inner.size * inner.to_stride) {
    inner.size *= outer.size;
  } else {
    dims.push_back(outer);
  }
}

CopyPlan CopyPlan::Between(const DenseTensor& from, const DenseTensor& to) {
  return MakePlan(from, to.layout(), reinterpret_cast<uintptr_t>(to.data()));
}

CopyPlan CopyPlan::Gather(const DenseTensor& from) {
  return MakePlan(from, *Layout::Compact(from.shape()), 0);
}

void CopyPlan::Run(const Cpu& cpu, const void* from, void* to, int64_t first, int64_t n) const {
  const auto* source = static_cast<const char*>(from);
  auto* target = static_cast<char*>(to);
  if (n != 0 && contiguous() && n * unit <= cpu.grain_bytes) {
    std::memcpy(target + first * unit, source + first * unit, n * unit);
    return;
  }
  // Each turn copies the largest box that starts at `first`: whole inner dimensions, and part of
  // the next one out.
  while (n != 0) {
    size_t outer = dims.size() - 1;
    int64_t inner_units = 1;
    int64_t position = first;
    for (; outer > 0 && position % dims[outer].size == 0 && inner_units * dims[outer].size <= n;
         --outer) {
      inner_units *= dims[outer].size;
      position /= dims[outer].size;
    }
    CopyDimensions box(dims.begin() + outer, dims.end());
    box[0].size = std::min(box[0].size - position % box[0].size, n / inner_units);
    const int64_t units = box[0].size * inner_units;
    int64_t from_offset = 0;
    int64_t to_offset = 0;
    for (size_t dim = outer; position != 0; position /= dims[dim--].size) {
      from_offset += position % dims[dim].size * dims[dim].from_stride;
      to_offset += position % dims[dim].size * dims[dim].to_stride;
    }
    CopyStrided(cpu, source + from_offset, target + to_offset, std::move(box), unit);
    first += units;
    n -= units;
  }
}

}  // namespace gangway::internal

void gangway::DenseHostTensor::CopyTo(void* destination) const {
  const internal::CopyPlan plan = internal::CopyPlan::Gather(*this);
  plan.Run(internal::Cpu(), data(), destination, 0, plan.count);
}
