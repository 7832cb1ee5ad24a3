// Finds things by the range of addresses that they cover. Not thread-safe.
#ifndef GANGWAY_BRIDGE_SRC_ADDRESS_INDEX_H_
#define GANGWAY_BRIDGE_SRC_ADDRESS_INDEX_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

namespace gangway::internal {

struct AddressRange {
  AddressRange(const void* data, size_t size)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + size) {}

  bool Contains(AddressRange other) const { return begin <= other.begin && other.end <= end; }
  bool Overlaps(AddressRange other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  uintptr_t begin;
  uintptr_t end;
};

template <typename T>
class AddressIndex {
 public:
  using Entries = std::multimap<uintptr_t, std::pair<AddressRange, T>>;
  using Position = Entries::iterator;

  Position Add(AddressRange range, T item) {
    longest_ = std::max(longest_, range.end - range.begin);
    return entries_.emplace(range.begin, std::pair(range, std::move(item)));
  }

  // Returns the item, so that the caller can destroy it outside a lock.
  [[gnu::noinline]] T Remove(Position position) {
    T item = std::move(position->second.second);
    entries_.erase(position);
    if (entries_.empty()) longest_ = 0;
    return item;
  }

  // Calls `visit(AddressRange, T&)` for each entry that overlaps `range`, until it returns false.
  template <typename Visitor>
  void ForEachOverlap(AddressRange range, Visitor visit) {
    for (auto entry = entries_.lower_bound(range.end); entry != entries_.begin();) {
      auto& [covered, item] = (--entry)->second;
      if (covered.begin + longest_ <= range.begin) return;
      if (covered.Overlaps(range) && !visit(covered, item)) return;
    }
  }

 private:
  Entries entries_;
  uintptr_t longest_ = 0;  // bounds how far back a search has to look
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_ADDRESS_INDEX_H_
