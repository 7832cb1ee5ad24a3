// The allocations that an immutable runtime holds, by address. Thread-safe.
//
// Most loans last for one op, so the newest sit in a few slots, and only those that outlast their
// slot pay for a place in the tree.
#ifndef GANGWAY_BRIDGE_SRC_FROZEN_INDEX_H_
#define GANGWAY_BRIDGE_SRC_FROZEN_INDEX_H_

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "abi.h"
#include "gangway/internal/spin_lock.h"
#include "host_runtime/src/shards.h"

namespace gangway::internal {

class alignas(kCacheLine) FrozenIndex final : public RefCounted {
 public:
  // Belongs to the loan, and stays where it is from Add to Remove.
  struct Entry {
    Allocation* allocation = nullptr;
    size_t slot = 0;
    std::optional<AddressIndex<Allocation*>::Position> position;
  };

  void Add(Entry& entry) {
    const std::lock_guard lock(lock_);
    size_.store(size_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    entry.slot = next_slot_++ % slots_.size();
    if (Entry* older = std::exchange(slots_[entry.slot], &entry)) [[unlikely]] {
      older->position = tree_.Add(RangeOf(*older->allocation), older->allocation);
    }
  }

  void Remove(Entry& entry) {
    const std::lock_guard lock(lock_);
    size_.store(size_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
    if (entry.position) [[unlikely]] {
      tree_.Remove(*entry.position);
    } else {
      slots_[entry.slot] = nullptr;
    }
  }

  // An allocation that overlaps `range` and whose own range `accept` takes, or null.
  template <typename Predicate>
  Ref<Allocation> Find(AddressRange range, Predicate accept) {
    return size_.load(std::memory_order_relaxed) != 0 ? Search(range, accept) : nullptr;
  }

 private:
  template <typename Predicate>
  [[gnu::noinline]] Ref<Allocation> Search(AddressRange range, Predicate accept) {
    Ref<Allocation> found;
    const auto visit = [&](AddressRange covered, Allocation* allocation) {
      if (covered.Overlaps(range) && accept(covered)) found = Ref<Allocation>::Share(allocation);
      return !found;
    };
    const std::lock_guard lock(lock_);
    for (const Entry* entry : slots_) {
      if (entry != nullptr && !visit(RangeOf(*entry->allocation), entry->allocation)) return found;
    }
    tree_.ForEachOverlap(range, visit);
    return found;
  }

  SpinLock lock_;
  std::atomic<size_t> size_{0};  // written under the lock
  std::array<Entry*, 8> slots_{};
  size_t next_slot_ = 0;
  AddressIndex<Allocation*> tree_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_FROZEN_INDEX_H_
