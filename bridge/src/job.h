// An op, conversion or variable access that takes a place in the order and runs later.
#ifndef GANGWAY_BRIDGE_SRC_JOB_H_
#define GANGWAY_BRIDGE_SRC_JOB_H_

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backlog.h"
#include "gangway/results.h"
#include "gangway/work_queue.h"
#include "host_runtime/src/running_task.h"

namespace gangway::internal {

class Job;

// A runtime's unfinished jobs, and where they run.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // The last two are as in RuntimeOptions.
  Scheduler(std::shared_ptr<WorkQueue> queue, std::shared_ptr<Tracer> tracer,
            size_t max_pending_ops, std::function<bool()> interrupted)
      : sequencer_(MakeRef<Sequencer>(std::move(tracer))),
        backlog_(max_pending_ops, std::move(interrupted)),
        queue_(std::move(queue)) {}

  Sequencer& sequencer() const { return *sequencer_; }
  // Blocks until the jobs issued so far have finished. Fails if one of them needs this thread.
  absl::Status Wait();
  // Blocks until no job is runnable, but unlike Wait never for ever: see Backlog::Drain.
  void Drain() { backlog_.Drain(); }
  // Cancels the jobs that have not started, and all later ones. Waits for the rest, lets go of the
  // queue and calls `then`. If a job needs this thread, those last two follow that job's end.
  void Shutdown(absl::AnyInvocable<void() &&> then);
  // For a forked child: whether the parent had no job, and no thread in the middle of ending one.
  bool WasIdle();

 private:
  friend class Job;

  std::vector<Ref<Job>> Unfinished();

  const Ref<Sequencer> sequencer_;
  Backlog backlog_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::shared_ptr<WorkQueue> queue_;
  std::list<Ref<Job>> jobs_;
};

class Job final : public Task {
 public:
  struct Spec {
    absl::InlinedVector<Use, 3> uses;
    // Does the work. It is destroyed before anything that waits for the job is let go.
    absl::AnyInvocable<Async<Values>(Job&)> body;
    // Marks what the job should have written, if it is cancelled or fails without Spare.
    absl::AnyInvocable<void(const absl::Status&, uint64_t number)> on_failure;
    // Names the job in the error for a cancellation.
    absl::AnyInvocable<std::string() const> describe;
    // Too brief for the work queue: it runs on whichever thread clears its way.
    bool instant = false;
  };

  // Runs it on the work queue when its turn comes. This is where back-pressure holds a thread.
  static Results Enqueue(std::shared_ptr<Scheduler> scheduler, Spec spec);
  // Waits for its turn, and runs it on this thread.
  static absl::StatusOr<Values> RunHere(std::shared_ptr<Scheduler> scheduler, Spec spec);

  TensorHandle Result(size_t index, const Async<Values>& values);
  bool Cancel(std::string_view why);
  // A consumer can wake before the job has dropped its own reference to the results. Waiting out
  // that moment lets the consumer's reference be the last, which the next write may depend on.
  void AwaitHandOver() const {
    if (!made_.inherited()) handing_over_.wait(true);
  }

  // For the body: gives a handle that it writes another value.
  void Rebind(HandleState& handle, AnyTensor value);
  // For the body: says whether failing now would leave what it writes as good as it was.
  void Spare(bool spared) { spared_ = spared; }

 private:
  friend class Scheduler;
  struct Unit {};

  Job(std::shared_ptr<Scheduler> scheduler, Spec spec);

  void Start();
  void Runnable() override;
  void Ready() override;
  bool RunIfQueued() override;
  // These return false if it has started already.
  bool Run();
  bool Fail(absl::FunctionRef<absl::Status()> error);
  RunningTask MarkRunning();
  void Keep(Alias alias);
  void Complete(absl::StatusOr<Values> values);
  // Drops what the body held, and sets the handles that were given out early.
  absl::StatusOr<Values> Settle(absl::StatusOr<Values> values);

  const std::shared_ptr<Scheduler> scheduler_;
  std::list<Ref<Job>>::iterator position_;
  Spec spec_;
  const bool instant_ = spec_.instant;
  const ForkStamp made_;
  std::atomic<Backlog::Ticket> ticket_{0};
  std::atomic<bool> issued_{false};
  std::atomic<bool> queued_{false};
  std::atomic<bool> started_{false};  // or cancelled
  bool spared_ = false;
  absl::InlinedVector<Alias, 1> aliases_;
  absl::InlinedVector<Ref<Storage>, 1> aliased_;  // keeps those alive
  std::optional<Promise<Unit>> turn_;             // for RunHere
  Promise<Values> values_{this};
  std::atomic<bool> handing_over_{false};
  Promise<Unit> finished_{this};

  std::mutex mutex_;
  bool completing_ = false;
  std::map<size_t, TensorHandle> pending_results_;
};

// Whether an error that came before any write is one that trying again would give again. Such an op
// leaves what it would have written as it was.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) || absl::IsInvalidArgument(status) ||
         absl::IsNotFound(status) || absl::IsUnimplemented(status);
}

// Calls `visit(TensorHandle&)` for each tensor in a value, through any lists.
template <typename MaybeConstValue, typename Visitor>
void ForEachTensor(MaybeConstValue& value, Visitor&& visit) {
  if (auto* tensor = value.template As<TensorHandle>()) {
    visit(*tensor);
  } else if (auto* list = value.template As<Value::List>()) {
    for (auto& item : *list) ForEachTensor(item, visit);
  }
}

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_JOB_H_
