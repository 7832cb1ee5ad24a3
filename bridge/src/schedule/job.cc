#include "job.h"

#include <algorithm>

namespace gangway::internal {
namespace {

bool UsesLostOrder(const Job::Spec& spec) {
  return std::ranges::any_of(spec.uses, [](const auto& use) { return use.order->lost(); });
}

// Less than this is not worth counting. The limit on ops bounds it.
constexpr size_t kCountedBytes = size_t{32} << 10;

Backlog::Input MemoryOf(const AnyTensor& tensor) {
  const DenseTensor* memory = tensor.box().memory();
  if (memory != nullptr) return {memory->buffer().get(), memory->buffer()->size()};
  return {&tensor.box(),
          IsDense(tensor.dtype()) || tensor.dtype() == DType::kString ? tensor.size_bytes() : 0};
}

}  // namespace

absl::Status NoSuchResult(size_t index, size_t count) {
  return absl::OutOfRangeError(
      Cat("there is no result ", index, ": the op returned ", count, " tensors"));
}

AccessOrder* Job::Spec::Add(UserMemory& user_memory, const TensorHandle& tensor, Access access,
                            bool is_tensor) {
  HandleState& state = tensor.state();
  AccessOrder* order = state.order(&user_memory.sequencer());
  uses.push_back({order, access, is_tensor});
  if (order->lost()) return order;  // A thread of the parent may have held the handle's lock.
  const std::optional<AnyTensor> value = state.Latest();
  const Backlog::Input input = value ? MemoryOf(*value) : Backlog::Input{&state, 0};
  if (!value || input.bytes >= kCountedBytes) inputs.push_back(input);
  if (auto token = user_memory.Track(value, is_tensor ? access : Access::kRead))
    tokens.push_back(std::move(token));
  return order;
}

Job::Job(std::shared_ptr<Scheduler> scheduler, Spec spec)
    : Task(scheduler->sequencer_), scheduler_(std::move(scheduler)), spec_(std::move(spec)) {}

Results Job::Enqueue(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  if (UsesLostOrder(spec)) {
    absl::Status lost = Annotate(LostInFork(), spec.describe());
    return {Trusted(),
            spec.has_effects ? scheduler->NoteFailure(lost, spec.describe())->error() : lost};
  }
  RunningTask::NoteIssued();
  auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  Async<Values> values = job->values_.async();
  job->Start();
  if (job->ticket_ != 0 && !values.IsReady()) job->scheduler_->backlog_.WaitForRoom(job->tracer());
  return {std::move(job), std::move(values)};
}

absl::StatusOr<Values> Job::RunHere(std::shared_ptr<Scheduler> scheduler, Spec spec) {
  if (UsesLostOrder(spec)) return Annotate(LostInFork(), spec.describe());
  spec.uses.erase(std::ranges::remove_if(spec.uses, RunningTask::HolderOf).begin(),
                  spec.uses.end());
  const auto job = Ref<Job>::Adopt(new Job(std::move(scheduler), std::move(spec)));
  const Async<Values> values = job->values_.async();
  const Async<Unit> turn = job->turn_.emplace(job.get()).async();
  job->Start();
  if (const absl::Status waited = turn.Await().status(); waited.ok()) {
    job->Run();
  } else {
    job->Fail([&] { return Annotate(waited, job->spec_.describe()); });
  }
  return values.Await();
}

void Job::Start() {
  const auto uses = std::move(spec_.uses);
  {
    const std::lock_guard lock(scheduler_->mutex_);
    position_ = scheduler_->jobs_.insert(scheduler_->jobs_.end(), Ref<Job>::Share(this));
  }
  scheduler_->backlog_.Hold(spec_.inputs);
  late_ = scheduler_->closed_;
  Issue(uses);
  // Either Shutdown sees the first of these, or this sees the second.
  issued_ = true;
  if (MissedShutdown()) Cancel(kRuntimeDestroyed);
}

bool Job::MissedShutdown() const {
  return scheduler_->closed_ && !(turn_ && runnable_ && RunningTask::Any());
}

void Job::Runnable() {
  if (!turn_) ticket_ = scheduler_->backlog_.Add();
  runnable_ = true;
}

void Job::Ready() {
  if (turn_) return void(turn_->Set(Unit{}));
  if (late_) return void(Cancel(kRuntimeDestroyed));
  instant_ ? void(Run()) : scheduler_->Submit(*this);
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
    const absl::StatusOr<Values>& ready = values.Await(Trusted());
    Complete(ready.ok() ? std::move(values).Await() : ready);
  } else {
    values.OnReady(Trusted(), [self = Ref<Job>::Share(this)](const absl::StatusOr<Values>& ready) {
      self->Complete(ready);
    });
  }
  return true;
}

bool Job::Cancel(std::string_view why) {
  return Fail([&] {
    Spare(true);
    return absl::CancelledError(Cat(spec_.describe(), " ", why));
  });
}

bool Job::CancelForCaller() {
  return Fail([&] {
    caller_knows_ = true;
    return absl::CancelledError(Cat(spec_.describe(), " was cancelled"));
  });
}

bool Job::Fail(absl::FunctionRef<absl::Status()> error) {
  if (made_.inherited() || started_.exchange(true)) return false;
  Complete(error());
  if (turn_) turn_->Set(Unit{});
  return true;
}

void Job::Rebind(HandleState& handle, absl::StatusOr<AnyTensor> value) {
  const std::optional<Alias> alias = handle.Set(std::move(value));
  if (!alias) return;
  aliases_.push_back(*alias);
  aliased_.push_back(Ref<AccessOrder>::Share(alias->actual));
}

std::optional<TensorHandle> Job::Result(size_t index) {
  if (made_.inherited()) return TensorHandle(absl::StatusOr<AnyTensor>(LostInFork()));
  const std::lock_guard lock(mutex_);
  if (const auto asked = pending_results_.find(index); asked != pending_results_.end())
    return asked->second;
  if (completing_) return std::nullopt;
  return pending_results_.emplace(index, TensorHandle(MakeRef<HandleState>(AddResult())))
      .first->second;
}

void Job::Complete(absl::StatusOr<Values> values) {
  // Continuations run after all of this, so they may wait for the runtime, or destroy it.
  RunFlat([self = Ref<Job>::Share(this), values = SetResults(std::move(values))]() mutable {
    const RunningTask running = self->MarkRunning();
    Scheduler& scheduler = *self->scheduler_;
    self->Finish(self->aliases_);
    self->handing_over_ = !self->values_.IsSet();
    Promise<Values>(std::move(self->values_)).Set(std::move(values));
    self->handing_over_ = false;
    self->handing_over_.notify_all();
    scheduler.backlog_.Remove(self->ticket_);
    scheduler.Remove(*self);
    self->finished_.Set(Unit{});
  });
}

absl::Status Job::NoteFailure(const absl::Status& error) {
  const auto failure = MakeRef<Failure>(error, sequencer(), number());
  if (!spared_ && spec_.on_failure) spec_.on_failure(failure);
  caller_knows_ ? failure->MarkHeard() : scheduler_->unheard_.Add(failure, spec_.describe());
  return failure->error();
}

absl::StatusOr<Values> Job::SetResults(absl::StatusOr<Values> values) {
  // Dropping a tensor can run its owner's code, which may come back to the runtime.
  const RunningTask running = MarkRunning();
  if (!values.ok() && has_effects_ && !turn_) values = NoteFailure(values.status());
  scheduler_->backlog_.Release(spec_.inputs);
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
      HandleState& state = early.mapped().state();
      absl::StatusOr<AnyTensor> value = tensor.state().Get(number());
      const size_t bytes = value.ok() ? std::min(MemoryOf(*value).bytes, value->size_bytes()) : 0;
      if (bytes >= kCountedBytes) scheduler_->backlog_.NoteResult({&state, bytes});
      Rebind(state, std::move(value));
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

}  // namespace gangway::internal
