// An op, conversion or variable access that takes a place in the order and runs later.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_JOB_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_JOB_H_

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "gangway/results.h"
#include "host_runtime/internal/async/running_task.h"
#include "scheduler.h"
#include "user_memory.h"

namespace gangway::internal {

class Job final : public Task {
 public:
  static constexpr std::string_view kRuntimeDestroyed = "was cancelled: its runtime was destroyed";

  struct Spec {
    // Claims a tensor, and counts its memory as held. Gives its order.
    AccessOrder* Add(UserMemory& user_memory, const TensorHandle& tensor, Access access,
                     bool is_tensor = true);

    absl::InlinedVector<Use, 3> uses;
    absl::InlinedVector<Backlog::Input, 2> inputs;
    absl::InlinedVector<std::shared_ptr<void>, 1> tokens;  // see UserMemory
    // Does the work. It is destroyed before anything that waits for the job is let go.
    absl::AnyInvocable<Async<Values>(Job&)> body;
    // It writes or is stateful. So it outlasts its runtime's end, and its failure must be heard.
    bool has_effects = false;
    // Marks what such a job should have written, if it fails on the queue without Spare.
    absl::AnyInvocable<void(const Ref<Failure>&)> on_failure;
    // Names the job in the error for a cancellation.
    absl::AnyInvocable<std::string() const> describe;
    // Too brief for the work queue: it runs on whichever thread clears its way.
    bool instant = false;
  };

  // Runs it on the work queue when its turn comes. This is where back-pressure holds a thread.
  static Results Enqueue(std::shared_ptr<Scheduler> scheduler, Spec spec);
  // Waits for its turn, and runs it on this thread.
  static absl::StatusOr<Values> RunHere(std::shared_ptr<Scheduler> scheduler, Spec spec);

  // A handle that it will set, or nothing if it is too late for that.
  std::optional<TensorHandle> Result(size_t index);
  bool Cancel(std::string_view why);
  // For a caller, who needs no telling afterwards.
  bool CancelForCaller();
  // A consumer can wake before the job has dropped its own reference to the results. Waiting out
  // that moment lets the consumer's reference be the last, which the next write may depend on.
  void AwaitHandOver() const {
    if (!made_.inherited()) handing_over_.wait(true);
  }

  // For the body: gives a handle that it writes another value.
  void Rebind(HandleState& handle, absl::StatusOr<AnyTensor> value);
  // For the body: says whether failing now would leave what it writes as good as it was.
  void Spare(bool spared) { spared_ = spared; }

 private:
  friend class Scheduler;
  struct Unit {};

  Job(std::shared_ptr<Scheduler> scheduler, Spec spec);

  // Whether it was issued too late. A running op may still make synchronous calls.
  bool MissedShutdown() const;

  void Start();
  void Runnable() override;
  void Ready() override;
  bool RunIfQueued() override;
  // These return false if it has started already.
  bool Run();
  bool Fail(absl::FunctionRef<absl::Status()> error);
  RunningTask MarkRunning();
  void Complete(absl::StatusOr<Values> values);
  absl::Status NoteFailure(const absl::Status& error);
  // Drops what the body held, and sets the handles that were given out early.
  absl::StatusOr<Values> SetResults(absl::StatusOr<Values> values);

  const std::shared_ptr<Scheduler> scheduler_;
  std::list<Ref<Job>>::iterator position_;
  Spec spec_;
  const bool instant_ = spec_.instant;
  const bool has_effects_ = spec_.has_effects;
  const ForkStamp made_;
  std::atomic<Backlog::Ticket> ticket_{0};
  std::atomic<bool> issued_{false};
  std::atomic<bool> runnable_{false};
  std::atomic<bool> queued_{false};
  std::atomic<bool> started_{false};  // or cancelled
  bool late_ = false;                 // issued after the shutdown began
  bool spared_ = false;
  bool caller_knows_ = false;  // that it has failed
  absl::InlinedVector<Alias, 1> aliases_;
  absl::InlinedVector<Ref<AccessOrder>, 1> aliased_;  // keeps those alive
  std::optional<Promise<Unit>> turn_;                 // for RunHere
  Promise<Values> values_{this};
  std::atomic<bool> handing_over_{false};
  Promise<Unit> finished_{this};

  std::mutex mutex_;
  bool completing_ = false;
  std::map<size_t, TensorHandle> pending_results_;
};

absl::Status NoSuchResult(size_t index, size_t count);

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

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_JOB_H_
