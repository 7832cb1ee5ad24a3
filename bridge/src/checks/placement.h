// Lays tensors out in fresh memory as they lie in their own: with the same strides, alignment and
// overlaps.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_PLACEMENT_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_PLACEMENT_H_

#include <algorithm>
#include <numeric>
#include <vector>

#include "bridge/src/legacy/abi.h"

namespace gangway::internal {

struct Placement {
  struct Place {
    size_t storage;
    size_t offset;  // of the first element, in bytes
  };

  explicit Placement(absl::Span<const DenseTensor> tensors) : places(tensors.size()) {
    std::vector<size_t> by_address(tensors.size());
    std::iota(by_address.begin(), by_address.end(), 0);
    std::ranges::sort(by_address, {}, [&](size_t i) { return RangeOf(tensors[i]).begin; });
    uintptr_t start = 0;
    uintptr_t end = 0;
    for (const size_t i : by_address) {
      const AddressRange range = RangeOf(tensors[i]);
      if (storage_sizes.empty() || range.begin >= end) {
        start = range.begin - range.begin % Allocator::kAlignment;
        storage_sizes.push_back(0);
      }
      end = std::max(end, range.end);
      storage_sizes.back() = end - start;
      places[i] = {storage_sizes.size() - 1,
                   reinterpret_cast<uintptr_t>(tensors[i].data()) - start};
    }
  }

  std::vector<Place> places;  // one for each tensor
  std::vector<size_t> storage_sizes;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_PLACEMENT_H_
