#include "job.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"

namespace gangway {
namespace {

constexpr std::string_view kRuntimeDestroyed = "was cancelled: its runtime was destroyed";

absl::Status NoSuchResult(size_t index, size_t count) {
  return absl::OutOfRangeError(
      absl::StrCat("there is no result ", index, ": the op returned ", count, " tensors"));
}

[[gnu::noinline]] TensorHandle TensorAt(const absl::StatusOr<Values>& values, size_t index) {
  if (!values.ok()) return absl::StatusOr<AnyTensor>(values.status());
  const TensorHandle* found = nullptr;
  size_t count = 0;
  for (const Value& value : *values) {
    internal::ForEachTensor(value, [&](const TensorHandle& tensor) {
      if (count++ == index) found = &tensor;
    });
    if (found != nullptr) return *found;
  }
  return absl::StatusOr<AnyTensor>(NoSuchResult(index, count));
}

bool UsesLostStorage(const internal::Job::Spec& spec) {
  return std::ranges::any_of(spec.uses, [](const auto& use) { return use.storage->lost(); });
}

}  // namespace

Results::Results(internal::Trusted /*key*/, absl::StatusOr<Values>&& values)
    : values_(std::move(values)) {}
Results::Results(Ref<internal::Job> job, Async<Values> values)
    : job_(std::move(job)), values_(std::move(values)) {}
Results::Results(const Results& other) = default;
Results::Results(Results&& other) noexcept = default;
Results& Results::operator=(const Results& other) { return *this = Results(other); }
Results& Results::operator=(Results&& other) noexcept {
  Results taken(std::move(other));
  std::swap(job_, taken.job_);
  std::swap(values_, taken.values_);
  return *this;
}
Results::~Results() {
  if (job_) job_->AwaitHandOver();
}

TensorHandle Results::operator[](size_t index) const {
  if (!job_ && index == 0) [[likely]] {
    const absl::StatusOr<Values>& ready = values_.Await();
    const auto* first = ready.ok() && !ready->empty() ? ready->front().As<TensorHandle>() : nullptr;
    if (first != nullptr) return *first;
  }
  return values_.IsReady() ? TensorAt(values_.Await(), index) : job_->Result(index, values_);
}

bool Results::Cancel() const { return job_ && job_->Cancel("was cancelled"); }

namespace internal {

std::vector<Ref<Job>> Scheduler::Unfinished() {
  const std::lock_guard lock(mutex_);
  return {jobs_.begin(), jobs_.end()};
}

absl::Status Scheduler::Wait() {
  const std::vector<Ref<Job>> jobs = Unfinished();
  if (std::ranges::any_of(jobs, [](const Ref<Job>& job) { return RunningTask::Has(*job); }))
    return WaitsForItself();
  // Once the newest has finished, most have, and this thread need not wake for each.
  for (auto job = jobs.rbegin(); job != jobs.rend(); ++job)
    GW_RETURN_IF_ERROR((*job)->finished_.async().Await().status());
  return absl::OkStatus();
}

void Scheduler::Shutdown(absl::AnyInvocable<void() &&> then) {
  closed_ = true;
  // Newest first, so that cancelling one job does not clear the way for the next.
  for (std::vector<Ref<Job>> jobs = Unfinished(); !jobs.empty(); jobs.pop_back()) {
    if (jobs.back()->issued_) jobs.back()->Cancel(kRuntimeDestroyed);
  }
  const std::shared_ptr<void> ending(
      nullptr, [self = shared_from_this(), then = std::move(then)](void* /*null*/) mutable {
        std::unique_lock lock(self->mutex_);
        std::shared_ptr<WorkQueue> queue = std::move(self->queue_);
        lock.unlock();
        queue = nullptr;
        std::move(then)();
      });
  for (const Ref<Job>& job : Unfinished()) {
    const Async<Job::Unit> finished = job->finished_.async();
    if (!finished.Await().ok()) finished.OnReady([ending](const absl::StatusOr<Job::Unit>&) {});
  }
}

bool Scheduler::WasIdle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock.owns_lock() && jobs_.empty();
}

Job::Job(std::shared_ptr<Scheduler> scheduler, Spec spec)
    : Task(scheduler->sequencer_), scheduler_(std::move(scheduler)), spec_(std::move(spec)) {}

Results Job::Enqueue(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  if (UsesLostStorage(spec)) return {Trusted(), Annotate(LostInFork(), spec.describe())};
  RunningTask::NoteIssued();
  auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  Async<Values> values = job->values_.async();
  job->Start();
  if (job->ticket_ != 0 && !values.IsReady()) job->scheduler_->backlog_.WaitForRoom(job->tracer());
  return {std::move(job), std::move(values)};
}

absl::StatusOr<Values> Job::RunHere(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  if (UsesLostStorage(spec)) return Annotate(LostInFork(), spec.describe());
  spec.uses.erase(std::ranges::remove_if(spec.uses, RunningTask::HolderOf).begin(),
                  spec.uses.end());
  const auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  const Async<Values> values = job->values_.async();
  const Async<Unit> turn = job->turn_.emplace(job.get()).async();
  job->Start();
  if (const absl::Status waited = turn.Await().status(); waited.ok()) {
    job->Run();
  } else {
    job->Fail([&] {
      job->Spare(true);
      return Annotate(waited, job->spec_.describe());
    });
  }
  return values.Await();
}

void Job::Start() {
  const auto uses = std::move(spec_.uses);
  {
    const std::lock_guard lock(scheduler_->mutex_);
    position_ = scheduler_->jobs_.insert(scheduler_->jobs_.end(), Ref<Job>::Share(this));
  }
  Issue(uses);
  // Either Shutdown sees the first of these, or this sees the second.
  issued_ = true;
  if (scheduler_->closed_) Cancel(kRuntimeDestroyed);
}

void Job::Runnable() {
  if (!turn_) ticket_ = scheduler_->backlog_.Add();
}

void Job::Ready() {
  if (scheduler_->closed_) return void(Cancel(kRuntimeDestroyed));
  if (turn_) return void(turn_->Set(Unit{}));
  if (instant_) return void(Run());
  std::unique_lock lock(scheduler_->mutex_);
  const std::shared_ptr<WorkQueue> queue = scheduler_->queue_;
  lock.unlock();
  if (!queue) return;
  queued_ = true;
  const auto self = Ref<Job>::Share(this);
  // Cancelling does nothing once the job has run.
  absl::Cleanup unless_run = [self] { self->Cancel("was dropped by the work queue"); };
  GuardedInBackground("WorkQueue::Submit", [&] {
    queue->Submit([self, unless_run = std::move(unless_run)] { self->Run(); });
  });
}

bool Job::RunIfQueued() { return queued_ && Run(); }

RunningTask Job::MarkRunning() {
  return {*this, scheduler_->backlog_.num_active(),
          turn_ ? RunningTask::Role::kWithinOuter : RunningTask::Role::kAlone};
}

bool Job::Run() {
  if (made_.inherited() || started_.exchange(true)) return false;
  auto values = Guarded<Async<Values>>([&] {
    const RunningTask running = MarkRunning();
    return spec_.body(*this);
  });
  if (values.IsReady()) {
    Complete(std::move(values).Await());
  } else {
    values.OnReady([self = Ref<Job>::Share(this)](const absl::StatusOr<Values>& ready) {
      self->Complete(ready);
    });
  }
  return true;
}

bool Job::Cancel(std::string_view why) {
  return Fail([&] { return absl::CancelledError(absl::StrCat(spec_.describe(), " ", why)); });
}

bool Job::Fail(absl::FunctionRef<absl::Status()> error) {
  if (made_.inherited() || started_.exchange(true)) return false;
  Complete(error());
  if (turn_) turn_->Set(Unit{});
  return true;
}

void Job::Rebind(HandleState& handle, AnyTensor value) {
  if (const std::optional<Alias> alias = handle.Set(std::move(value))) Keep(*alias);
}

void Job::Keep(Alias alias) {
  aliases_.push_back(alias);
  aliased_.push_back(Ref<Storage>::Share(alias.actual));
}

TensorHandle Job::Result(size_t index, const Async<Values>& values) {
  if (made_.inherited()) return absl::StatusOr<AnyTensor>(LostInFork());
  {
    const std::lock_guard lock(mutex_);
    if (const auto asked = pending_results_.find(index); asked != pending_results_.end())
      return asked->second;
    if (!completing_) {
      return pending_results_.emplace(index, TensorHandle(MakeRef<HandleState>(AddResult())))
          .first->second;
    }
  }
  return TensorAt(values.Await(), index);  // a matter of moments
}

void Job::Complete(absl::StatusOr<Values> values) {
  // Continuations run after all of this, so they may wait for the runtime, or destroy it.
  RunFlat([self = Ref<Job>::Share(this), values = Settle(std::move(values))]() mutable {
    const RunningTask running = self->MarkRunning();
    Scheduler& scheduler = *self->scheduler_;
    self->Finish(self->aliases_);
    self->handing_over_ = !self->values_.IsSet();
    Promise<Values>(std::move(self->values_)).Set(std::move(values));
    self->handing_over_ = false;
    self->handing_over_.notify_all();
    scheduler.backlog_.Remove(self->ticket_);
    {
      const std::lock_guard lock(scheduler.mutex_);
      scheduler.jobs_.erase(self->position_);
    }
    self->finished_.Set(Unit{});
  });
}

absl::StatusOr<Values> Job::Settle(absl::StatusOr<Values> values) {
  // Dropping a tensor can run its owner's code, which may come back to the runtime.
  const RunningTask running = MarkRunning();
  if (!values.ok() && !spared_ && spec_.on_failure) spec_.on_failure(values.status(), number());
  spec_ = {};

  std::map<size_t, TensorHandle> pending;
  {
    const std::lock_guard lock(mutex_);
    completing_ = true;
    pending.swap(pending_results_);
  }
  // A handle that was given out early takes the place of the body's.
  size_t count = 0;
  for (Value& value : values.ok() ? absl::MakeSpan(*values) : absl::Span<Value>()) {
    ForEachTensor(value, [&](TensorHandle& tensor) {
      const auto early = pending.extract(count++);
      if (!early) return;
      if (const auto alias = early.mapped().state().Set(tensor.state().Get(number()))) Keep(*alias);
      tensor = early.mapped();
    });
  }
  for (const auto& [index, handle] : pending) {
    handle.state().Set(values.ok() ? NoSuchResult(index, count) : values.status());
  }

  // What runs next may ask whether it has the last reference to a result.
  if (!values_.HasConsumers()) values = Values();
  return values;
}

}  // namespace internal
}  // namespace gangway
