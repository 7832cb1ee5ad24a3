#include "job.h"

#include "absl/cleanup/cleanup.h"

namespace gangway {
namespace {

absl::Status NoSuchResult(size_t index, size_t count) {
  return absl::OutOfRangeError(
      absl::StrCat("there is no result ", index, ": the op returned ", count, " tensors"));
}

TensorHandle TensorAt(const absl::StatusOr<Values>& values, size_t index) {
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

}  // namespace

Results::Results(absl::StatusOr<Values> values) : values_(std::move(values)) {}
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
  return values_.IsReady() ? TensorAt(values_.Await(), index) : job_->Result(index, values_);
}

bool Results::Cancel() const { return job_ && job_->Cancel("was cancelled"); }

namespace internal {

std::vector<Ref<Job>> Scheduler::Unfinished() {
  const std::lock_guard lock(mutex_);
  return {jobs_.begin(), jobs_.end()};
}

void Scheduler::Wait() {
  for (const Ref<Job>& job : Unfinished()) job->finished_.async().Await().IgnoreError();
}

void Scheduler::Shutdown() {
  // Newest first, so that cancelling one job does not clear the way for the next.
  const std::vector<Ref<Job>> jobs = Unfinished();
  for (auto job = jobs.rbegin(); job != jobs.rend(); ++job)
    (*job)->Cancel("was cancelled: its runtime was destroyed");
  Wait();
  std::shared_ptr<WorkQueue> queue;
  const std::lock_guard lock(mutex_);
  queue.swap(queue_);
}

Job::Job(std::shared_ptr<Scheduler> scheduler, Spec spec)
    : Task(scheduler->sequencer_), scheduler_(std::move(scheduler)), spec_(std::move(spec)) {}

Results Job::Enqueue(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  Async<Values> values = job->values_.async();
  job->Start();
  return {std::move(job), std::move(values)};
}

absl::StatusOr<Values> Job::RunHere(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  const auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  const Async<Values> values = job->values_.async();
  const Async<Unit> turn = job->turn_.emplace().async();
  job->Start();
  turn.Await().IgnoreError();
  job->Run();
  return values.Await();
}

void Job::Start() {
  {
    const std::lock_guard lock(scheduler_->mutex_);
    position_ = scheduler_->jobs_.insert(scheduler_->jobs_.end(), Ref<Job>::Share(this));
  }
  const auto uses = std::move(spec_.uses);
  Issue(uses);
}

void Job::Ready() {
  if (turn_) return void(turn_->Set(Unit{}));
  if (instant_) return Run();
  std::unique_lock lock(scheduler_->mutex_);
  const std::shared_ptr<WorkQueue> queue = scheduler_->queue_;
  lock.unlock();
  if (!queue) return;
  const auto self = Ref<Job>::Share(this);
  // Cancelling does nothing once the job has run.
  absl::Cleanup unless_run = [self] { self->Cancel("was dropped by the work queue"); };
  Guarded<absl::Status>([&] {
    queue->Submit([self, unless_run = std::move(unless_run)] { self->Run(); });
    return absl::OkStatus();
  }).IgnoreError();
}

void Job::Run() {
  if (started_.exchange(true)) return;
  auto values = Guarded<Async<Values>>([&] { return spec_.body(*this); });
  if (values.IsReady()) return Complete(std::move(values).Await());
  values.OnReady([self = Ref<Job>::Share(this)](const absl::StatusOr<Values>& ready) {
    self->Complete(ready);
  });
}

bool Job::Cancel(std::string_view why) {
  if (started_.exchange(true)) return false;
  Complete(absl::CancelledError(absl::StrCat(spec_.describe(), " ", why)));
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
  // Continuations run after all of this, so they may wait for the runtime, or destroy it.
  RunFlat([self = Ref<Job>::Share(this), values = std::move(values)]() mutable {
    self->Finish(self->aliases_);
    self->handing_over_ = !self->values_.IsSet();
    Promise<Values>(std::move(self->values_)).Set(std::move(values));
    self->handing_over_ = false;
    self->handing_over_.notify_all();
    self->finished_.Set(Unit{});
    const std::lock_guard lock(self->scheduler_->mutex_);
    self->scheduler_->jobs_.erase(self->position_);
  });
}

}  // namespace internal
}  // namespace gangway
