// Makes asynchronous ops give the results of running them one at a time, in issue order.
//
// A Task claims the AccessOrder of everything that it touches, and runs when no earlier claim
// conflicts. A pending result has a provisional AccessOrder that its producer claims for writing,
// so waiting for an input is the same mechanism. When the result turns out to alias something, the
// two merge. An op that runs as it is issued, with no claim in its way, makes none.
//
// A task is stalled while it depends, through any chain, on a promise from outside. The stalled
// tasks' claims are kept a second time, on their own, and a task that is granted all of those
// needs nothing but time.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_ORDERING_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_ORDERING_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "failure.h"
#include "gangway/any_tensor.h"
#include "gangway/ref.h"
#include "gangway/stream.h"
#include "host_runtime/internal/base/fork.h"

namespace gangway::internal {

class AccessOrder;
class Task;
class Tracer;

// Numbers tasks, and locks the orders that they claim. Each runtime has its own. Two become one
// when a task touches orders of both.
class Sequencer final : public RefCounted {
 public:
  explicit Sequencer(std::shared_ptr<Tracer> tracer = nullptr) : tracer_(std::move(tracer)) {}
  ~Sequencer() override;

  // That of its runtime, or null.
  Tracer* tracer() const { return tracer_.get(); }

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
  std::mutex& mutex();

  const std::shared_ptr<Tracer> tracer_;
  std::mutex mutex_;
  ForkStamp mutex_made_;
  std::atomic<Sequencer*> joined_{nullptr};  // owns a reference
  uint64_t last_number_ = 0;
};

// The unfinished tasks that use one order, by number. Guarded by the sequencer's lock.
struct Claims {
  using Tasks = std::multimap<uint64_t, Task*>;
  struct Waiter {
    Task* task;
    Access access;
  };

  // Those that a later claim for `access` has to wait for.
  const Tasks& Rivals(Access access) const { return access == Access::kWrite ? all : blockers; }
  void Add(Task& task, Access access);
  void AddProducer(Task& task);
  void Remove(Task& task, bool blocks);
  void Merge(Claims& other);
  // Calls `granted(Task&)` for each waiting claim that has no earlier rival left.
  template <typename Granted>
  void Grant(Granted granted);

  Tasks all;
  Tasks blockers;                           // those among them that later readers wait for
  std::multimap<uint64_t, Waiter> waiting;  // those not yet granted
};

// The order of access to one piece of memory, shared by all its aliases.
class AccessOrder final : public RefCounted {
 public:
  explicit AccessOrder(Ref<Sequencer> sequencer) : sequencer_(std::move(sequencer)) {}
  ~AccessOrder() override;

  Sequencer& sequencer() const { return *sequencer_; }

  // Whether `access` could happen right now. Takes no lock.
  bool Allows(Access access);

  // Whether a task had claimed it when this process was forked. That claim is never given up.
  bool lost();

  bool poisoned() { return Root().poisoned_.load(std::memory_order_acquire); }
  bool Readable() { return Allows(Access::kRead) && !poisoned(); }
  // The error of a failed write that concerns task `number`, if there is one.
  absl::Status PoisonFor(uint64_t number);
  // Notes that a write has failed. That concerns the tasks that are issued until it is heard.
  void Poison(Ref<Failure> failure);

 private:
  friend class Task;

  using ReadyTasks = absl::InlinedVector<Ref<Task>, 2>;

  AccessOrder& Root();
  // These need the sequencer's lock.
  void MarkClaimed();
  Claims& stalled();
  static void Merge(AccessOrder& first, AccessOrder& second);
  void Grant(ReadyTasks& ready);

  const Ref<Sequencer> sequencer_;
  std::atomic<AccessOrder*> merged_into_{nullptr};  // owns a reference

  // Summaries of what follows, for readers without the lock.
  std::atomic<bool> claimed_{false};
  std::atomic<bool> blocked_{false};
  std::atomic<bool> poisoned_{false};
  ForkStamp last_claimed_;

  Claims claims_;
  std::unique_ptr<Claims> stalled_;  // made when first needed
  Task* producer_ = nullptr;         // set while this is provisional
  std::vector<Ref<Failure>> poisons_;
  uint8_t height_ = 0;  // of the tree that has merged into it
};

class Task : public RefCounted {
 public:
  struct Use {
    AccessOrder* order;
    Access access;
    // False for state that no result can alias, such as a random generator.
    bool is_tensor = true;
  };
  // An order that the task claims, and the one of the memory that it turned out to stand for.
  struct Alias {
    AccessOrder* claimed;
    AccessOrder* actual;
  };

  // The task's place in issue order.
  uint64_t number() const { return number_; }
  Tracer* tracer() const { return sequencer_->tracer(); }

  // Whether its turn has come, and one of its claims on an argument allows `use`.
  bool Holds(const Use& use) const;
  // Notes the task that its thread waits for, or null, and returns the one before.
  Task* SetAwaited(Task* task);
  // The tasks, which have one sequencer, and all that they wait for, through claims and through
  // waiting threads. In issue order.
  static std::vector<Ref<Task>> Prerequisites(absl::Span<Task* const> tasks);
  // Runs it on this thread if all that it lacks is a thread. Returns whether it did.
  virtual bool RunIfQueued() { return false; }

 protected:
  explicit Task(Ref<Sequencer> sequencer) : sequencer_(std::move(sequencer)) {}

  Sequencer& sequencer() const { return *sequencer_; }

  // Takes a place in the order. Ready follows, on this thread or the one that clears the way.
  void Issue(absl::Span<const Use> uses);
  // In place of Issue, for a task that someone outside will finish. It stalls its dependants.
  void IssueAsPromise();
  // An order for a result that is not there yet. Call it between Issue and Finish.
  Ref<AccessOrder> AddResult();
  // Gives up all claims. Called before the task is ready, it withdraws it; Ready may still follow
  // if it was on its way.
  void Finish(absl::Span<const Alias> aliases = {});

  virtual void Ready() = 0;
  // Called at most once, before Ready and under the sequencer's lock, when it is not stalled.
  virtual void Runnable() {}

 private:
  friend class AccessOrder;

  struct Claim {
    Ref<AccessOrder> order;
    bool blocks;
    bool is_tensor;
    bool writes;
  };

  // These need the sequencer's lock.
  void Stall(absl::Span<const Use> uses);
  void Unstall();
  void BlockReadersOfPossibleAliases();

  static void Start(AccessOrder::ReadyTasks& ready);

  const Ref<Sequencer> sequencer_;
  uint64_t number_ = 0;
  absl::InlinedVector<Claim, 3> claims_;
  size_t num_waiting_ = 0;
  size_t num_stalls_ = 0;  // the same among the stalled tasks' claims
  bool stalled_ = false;
  bool blocks_readers_ = false;
  Task* awaited_ = nullptr;
  Ref<Task> self_;  // until ready
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_ORDERING_H_
