// Makes asynchronous ops give the results of running them one at a time, in issue order.
//
// A Task claims the Storage of everything that it touches, and runs when no earlier claim
// conflicts. A pending result has a provisional storage that its producer claims for writing, so
// waiting for an input is the same mechanism. When the result turns out to alias something, the two
// storages merge. An op that runs at once, on storages with no claims, makes none.
#ifndef GANGWAY_INTERNAL_ORDERING_H_
#define GANGWAY_INTERNAL_ORDERING_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "gangway/ref.h"
#include "gangway/stream.h"

namespace gangway::internal {

class Storage;
class Task;

// Numbers tasks, and locks the storages that they claim. Each runtime has its own. Two become one
// when a task touches storages of both.
class Sequencer final : public RefCounted {
 public:
  ~Sequencer() override;

  // Holds the lock of whichever sequencer this one has become.
  class Lock {
   public:
    explicit Lock(Sequencer& sequencer);
    uint64_t NextNumber() { return ++root_->last_number_; }

   private:
    Sequencer* root_;
    std::unique_lock<std::mutex> lock_;
  };

  static void Join(Sequencer& older, Sequencer& newer);

 private:
  Sequencer* Root();

  std::mutex mutex_;
  std::atomic<Sequencer*> joined_{nullptr};  // owns a reference
  uint64_t last_number_ = 0;
};

// The order of access to one piece of memory, shared by all its aliases.
class Storage final : public RefCounted {
 public:
  explicit Storage(Ref<Sequencer> sequencer) : sequencer_(std::move(sequencer)) {}
  ~Storage() override;

  Sequencer& sequencer() const { return *sequencer_; }

  // Whether `access` could happen right now. Takes no lock.
  bool Allows(Access access);

  bool poisoned() { return Root().poisoned_.load(std::memory_order_acquire); }
  bool Readable() { return Allows(Access::kRead) && !poisoned(); }
  // The failed write, if any, that came before task `number`.
  absl::Status PoisonBefore(uint64_t number);
  // Notes that task `number` should have written this, and failed.
  void Poison(const absl::Status& error, uint64_t number);
  // Forgets a failed write.
  void Heal();

 private:
  friend class Task;

  struct Waiter {
    Task* task;
    Access access;
  };
  using ReadyTasks = absl::InlinedVector<Ref<Task>, 2>;

  Storage& Root();
  // These need the sequencer's lock.
  void Absorb(Storage& other);
  void Grant(ReadyTasks& ready);

  const Ref<Sequencer> sequencer_;
  std::atomic<Storage*> merged_into_{nullptr};  // owns a reference

  // Summaries of what follows, for readers without the lock.
  std::atomic<bool> claimed_{false};
  std::atomic<bool> blocked_{false};
  std::atomic<bool> poisoned_{false};

  std::multiset<uint64_t> claims_;           // the numbers of unfinished tasks
  std::multiset<uint64_t> blockers_;         // those among them that later readers wait for
  std::multimap<uint64_t, Waiter> waiting_;  // those not yet granted
  Task* producer_ = nullptr;                 // set while this is provisional
  absl::Status poison_;
  uint64_t poison_number_ = 0;
};

// A storage that is made when first needed.
class StorageSlot {
 public:
  StorageSlot() = default;
  StorageSlot(const StorageSlot&) = delete;
  StorageSlot& operator=(const StorageSlot&) = delete;
  ~StorageSlot() { Ref<Storage>::Adopt(storage_.load(std::memory_order_relaxed)); }

  // Makes the storage if there is none and `sequencer` is not null.
  Storage* Get(Sequencer* sequencer = nullptr) {
    Storage* storage = storage_.load(std::memory_order_acquire);
    return storage != nullptr || sequencer == nullptr ? storage : Make(*sequencer);
  }
  // Fills the slot if it is empty. Returns what it holds.
  Storage* Offer(Storage* storage);

 private:
  Storage* Make(Sequencer& sequencer);

  std::atomic<Storage*> storage_{nullptr};
};

class Task : public RefCounted {
 public:
  struct Use {
    Storage* storage;
    Access access;
    // False for state that no result can alias, such as a random generator.
    bool is_tensor = true;
  };
  // A storage that the task claims, and the one of the memory that it turned out to stand for.
  struct Alias {
    Storage* claimed;
    Storage* actual;
  };

  // The task's place in issue order.
  uint64_t number() const { return number_; }

 protected:
  explicit Task(Ref<Sequencer> sequencer) : sequencer_(std::move(sequencer)) {}

  Sequencer& sequencer() const { return *sequencer_; }

  // Takes a place in the order. Ready follows, on this thread or the one that clears the way.
  void Issue(absl::Span<const Use> uses);
  // A storage for a result that is not there yet. Call it between Issue and Finish.
  Ref<Storage> AddResult();
  // Gives up all claims. Called before the task is ready, it withdraws it; Ready may still follow
  // if it was on its way.
  void Finish(absl::Span<const Alias> aliases = {});

  virtual void Ready() = 0;

 private:
  friend class Storage;

  struct Claim {
    Ref<Storage> storage;
    bool blocks;
    bool is_tensor;
  };

  void BlockReadersOfPossibleAliases();
  static void Start(Storage::ReadyTasks& ready);

  const Ref<Sequencer> sequencer_;
  uint64_t number_ = 0;
  absl::InlinedVector<Claim, 3> claims_;
  size_t num_waiting_ = 0;
  bool blocks_readers_ = false;
  Ref<Task> self_;  // until ready
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_ORDERING_H_
