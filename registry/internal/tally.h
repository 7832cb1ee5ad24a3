// Counts the commonest of an open set of things, such as an op's signatures, in bounded memory.
#ifndef GANGWAY_REGISTRY_INTERNAL_TALLY_H_
#define GANGWAY_REGISTRY_INTERNAL_TALLY_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"

namespace gangway::internal {

// A thing is known by a hash, and has a slot among the few that follow that. When those are taken,
// one newcomer in many takes the least counted one. So whatever is common gets in, and what is
// rare costs little. `Counts` has `uint64_t total()` and `void Clear()`, and is thread-safe.
template <typename Counts, size_t kSlots>
class Tally {
 public:
  // Null if there is no room for it. Takes no lock for one that it has.
  Counts* Find(uint64_t hash, absl::FunctionRef<std::string()> describe) {
    hash |= 1;  // An empty slot has 0.
    for (size_t i = 0; i < kWays; ++i) {
      Slot& slot = slots_[IndexOf(hash, i)];
      if (slot.hash.load(std::memory_order_acquire) == hash) return &slot.counts;
    }
    return Admit(hash, describe);
  }

  // Calls `visit(const std::string&, Counts&)` for each.
  template <typename Visitor>
  void ForEach(bool reset, Visitor visit) {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < kSlots; ++i) {
      if (slots_[i].hash == 0) continue;
      visit(texts_[i], slots_[i].counts);
      if (reset) slots_[i].hash = 0;
    }
  }

 private:
  static constexpr size_t kWays = std::min<size_t>(kSlots, 16);
  static constexpr uint64_t kOneIn = 61;  // a prime, so that it does not keep step with a loop

  struct Slot {
    std::atomic<uint64_t> hash{0};
    Counts counts;
  };

  static size_t IndexOf(uint64_t hash, size_t way) { return ((hash >> 48) + way) % kSlots; }

  // An empty slot if there is one, or else the least counted. Or that of `hash` itself.
  size_t SlotFor(uint64_t hash) {
    const auto worth = [&](size_t i) {
      return slots_[i].hash != 0 ? slots_[i].counts.total() + 1 : 0;
    };
    size_t least = IndexOf(hash, 0);
    for (size_t way = 0; way < kWays; ++way) {
      const size_t i = IndexOf(hash, way);
      if (slots_[i].hash == hash) return i;
      if (worth(i) < worth(least)) least = i;
    }
    return least;
  }

  [[gnu::noinline]] Counts* Admit(uint64_t hash, absl::FunctionRef<std::string()> describe) {
    const uint64_t holder = slots_[SlotFor(hash)].hash;
    if (holder != 0 && holder != hash && ++turned_away_ % kOneIn != 0) return nullptr;
    std::string text = describe();
    const std::lock_guard lock(mutex_);
    const size_t i = SlotFor(hash);
    if (slots_[i].hash != hash) {
      slots_[i].counts.Clear();
      texts_[i] = std::move(text);
      slots_[i].hash.store(hash, std::memory_order_release);
    }
    return &slots_[i].counts;
  }

  std::array<Slot, kSlots> slots_;
  std::atomic<uint64_t> turned_away_{0};
  std::mutex mutex_;
  std::array<std::string, kSlots> texts_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_TALLY_H_
