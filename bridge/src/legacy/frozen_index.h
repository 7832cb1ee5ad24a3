// The allocations that an immutable runtime holds, by address. Thread-safe.
//
// Most loans end before anything is looked up, so they start in a list. A search that finds the
// list long moves them to a tree.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_FROZEN_INDEX_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_FROZEN_INDEX_H_

#include <atomic>
#include <memory>
#include <mutex>

#include "abi.h"
#include "host_runtime/internal/base/shards.h"
#include "host_runtime/internal/base/spin_lock.h"

namespace gangway::internal {

class alignas(kCacheLine) FrozenIndex {
 public:
  // An index stays until its owner and its last loan have gone. Its lock and its size already tell
  // when that is, so a loan needs no counted reference.
  struct Disown {
    void operator()(FrozenIndex* index) const {
      std::unique_lock lock(index->lock_);
      index->owned_ = false;
      index->UnlockOrDelete(lock);
    }
  };
  using Owner = std::unique_ptr<FrozenIndex, Disown>;
  static Owner Make() { return Owner(new FrozenIndex); }

  // A reference to an allocation, which is frozen and in the index while this lives.
  class Loan : public ShortLived {
   public:
    Loan(const Ref<Allocation>& allocation, FrozenIndex& index)
        : freeze_(allocation), index_(index) {
      index.Add(*this);
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { index_.Remove(*this); }

   private:
    friend class FrozenIndex;

    const Freeze freeze_;
    FrozenIndex& index_;
    Loan* next_ = nullptr;
    Loan** link_ = nullptr;  // what points to it in the list; null once it is in the tree
    AddressIndex<Allocation*>::Position position_;
  };

  // An allocation that overlaps `range` and whose own range `accept` takes, or null.
  template <typename Predicate>
  Ref<Allocation> Find(AddressRange range, Predicate accept) {
    return size_.load(std::memory_order_relaxed) != 0 ? Search(range, accept) : nullptr;
  }

 private:
  static constexpr size_t kLongestList = 8;

  void Add(Loan& loan) {
    const std::lock_guard lock(lock_);
    size_.store(size_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    loan.link_ = &first_;
    loan.next_ = std::exchange(first_, &loan);
    if (loan.next_ != nullptr) loan.next_->link_ = &loan.next_;
  }

  void Remove(Loan& loan) {
    std::unique_lock lock(lock_);
    size_.store(size_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
    if (loan.link_ != nullptr) [[likely]] {
      Unlink(loan);
    } else {
      tree_.Remove(loan.position_);
    }
    UnlockOrDelete(lock);
  }

  void UnlockOrDelete(std::unique_lock<SpinLock>& lock) {
    const bool unused = !owned_ && size_.load(std::memory_order_relaxed) == 0;
    lock.unlock();
    if (unused) [[unlikely]] {
      delete this;
    }
  }

  static void Unlink(Loan& loan) {
    *loan.link_ = loan.next_;
    if (loan.next_ != nullptr) loan.next_->link_ = loan.link_;
    loan.link_ = nullptr;
  }

  template <typename Predicate>
  [[gnu::noinline]] Ref<Allocation> Search(AddressRange range, Predicate accept) {
    Ref<Allocation> found;
    const auto visit = [&](AddressRange covered, Allocation* allocation) {
      if (covered.Overlaps(range) && accept(covered)) found = Ref<Allocation>::Share(allocation);
      return !found;
    };
    const std::lock_guard lock(lock_);
    size_t listed = 0;
    for (Loan* loan = first_; loan != nullptr; loan = loan->next_) {
      Allocation* allocation = loan->freeze_.allocation().get();
      if (++listed > kLongestList) {
        loan->position_ = tree_.Add(RangeOf(*allocation), allocation);
        Unlink(*loan);
      } else if (!visit(RangeOf(*allocation), allocation)) {
        return found;
      }
    }
    tree_.ForEachOverlap(range, visit);
    return found;
  }

  SpinLock lock_;
  bool owned_ = true;
  std::atomic<size_t> size_{0};  // written under the lock
  Loan* first_ = nullptr;
  AddressIndex<Allocation*> tree_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_FROZEN_INDEX_H_
