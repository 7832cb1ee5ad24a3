#include "copy_launch.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace gangway::internal {
namespace {

using kernels::Walk;

constexpr int64_t kVectorBytes = sizeof(kernels::Bytes16);

int64_t DivideUp(int64_t number, int64_t divisor) { return (number + divisor - 1) / divisor; }

void Append(Walk& walk, const CopyDimension& dim) {
  walk.dims[walk.rank++] = {kernels::Divisor::Of(dim.size), dim.from_stride, dim.to_stride};
}

// The dimension along which one side's units are closest together, but not all in one place.
const CopyDimension* Fastest(const CopyPlan& plan, int64_t CopyDimension::* stride) {
  return std::ranges::min_element(plan.dims, {}, [&](const CopyDimension& dim) {
    return dim.*stride != 0 ? std::abs(dim.*stride) : INT64_MAX;
  });
}

// Whether every tile starts on a vector's boundary.
bool TilesAreAligned(const Walk& tiles, const void* origin, int64_t Walk::Dimension::* stride) {
  auto bits = reinterpret_cast<uintptr_t>(origin);
  for (const Walk::Dimension& dim : absl::MakeSpan(tiles.dims, tiles.rank)) {
    if (dim.size.value > 1) bits |= dim.*stride;
  }
  return bits % kVectorBytes == 0;
}

kernels::TileSide SideOf(int64_t size, int64_t width, int64_t unit, int64_t unit_stride,
                         int64_t row_stride, bool aligned) {
  // Short rows that follow one another, such as the pixels of an image, make one long one.
  const bool flat = width == size && row_stride == width * unit;
  const bool whole_rows = (row_stride | width * unit) % kVectorBytes == 0;
  return {size,
          unit_stride,
          row_stride,
          DivideUp(int64_t{1} << 32, width),
          static_cast<int>(width),
          aligned && unit_stride == unit && (flat || whole_rows)};
}

}  // namespace

int64_t PlanGather(const CopyPlan& plan, const void* from, void* to, int64_t first, int64_t count,
                   kernels::GatherArgs& args) {
  args.from = static_cast<const char*>(from);
  args.to = static_cast<char*>(to);
  args.first = first;
  args.count = count;
  args.wide = (reinterpret_cast<uintptr_t>(to) + first * plan.unit) % kVectorBytes == 0;
  args.walk.rank = 0;
  int64_t compact_stride = plan.unit;
  for (auto dim = plan.dims.rbegin(); dim != plan.dims.rend(); compact_stride *= dim++->size) {
    args.wide &= dim->to_stride == compact_stride;
    Append(args.walk, *dim);
  }
  if (args.walk.rank == 1) Append(args.walk, {1, 0, 0});
  return DivideUp(count * plan.unit, kernels::GatherArgs::kBlockBytes);
}

int64_t PlanTranspose(const CopyPlan& plan, const void* from, void* to,
                      kernels::TransposeArgs& args) {
  const CopyDimension& across = *Fastest(plan, &CopyDimension::from_stride);
  const CopyDimension& down = *Fastest(plan, &CopyDimension::to_stride);
  const int64_t capacity = kernels::kSharedBytes / plan.unit;
  // The cache does as well for a matrix of a few lines.
  if (&across == &down || down.from_stride == 0 || across.size * down.size < capacity / 8) return 0;

  // As square as can be, unless one dimension is short enough to be taken whole.
  int64_t height = int64_t{1} << std::bit_width(static_cast<uint64_t>(capacity)) / 2;
  int64_t width = capacity / height;
  const auto rest_beside = [&](int64_t side) {
    return capacity / side / kVectorBytes * kVectorBytes;
  };
  if (down.size <= across.size && down.size < 2 * height) {
    width = rest_beside(height = down.size);
  } else if (across.size < 2 * width) {
    height = rest_beside(width = across.size);
  }
  width = std::min(width, across.size);
  height = std::min(height, down.size);

  Walk& tiles = args.tiles;
  tiles.rank = 0;
  int64_t blocks = 1;
  const auto tile = [&](const CopyDimension& dim, int64_t step) {
    Append(tiles, {DivideUp(dim.size, step), dim.from_stride * step, dim.to_stride * step});
    blocks *= DivideUp(dim.size, step);
  };
  tile(across, width);
  tile(down, height);
  for (auto dim = plan.dims.rbegin(); dim != plan.dims.rend(); ++dim) {
    if (&*dim != &across && &*dim != &down) tile(*dim, 1);
  }
  args.from = static_cast<const char*>(from);
  args.to = static_cast<char*>(to);
  args.source = SideOf(across.size, width, plan.unit, across.from_stride, down.from_stride,
                       TilesAreAligned(tiles, from, &Walk::Dimension::from_stride));
  args.target = SideOf(down.size, height, plan.unit, down.to_stride, across.to_stride,
                       TilesAreAligned(tiles, to, &Walk::Dimension::to_stride));
  args.swizzle = std::max(static_cast<int>(std::bit_width(static_cast<uint64_t>(width))) - 1, 3);
  return blocks;
}

}  // namespace gangway::internal
