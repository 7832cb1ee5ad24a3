#include "scheduler.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "job.h"

namespace gangway::internal {

Scheduler::Scheduler(RuntimeOptions& options, std::shared_ptr<Tracer> tracer)
    : sequencer_(MakeRef<Sequencer>(std::move(tracer))),
      backlog_(options.max_pending_ops, options.max_pending_bytes, std::move(options.interrupted)),
      unheard_(std::move(options.on_error)),
      queue_(std::move(options.work_queue)) {}

Scheduler::~Scheduler() = default;

Ref<Failure> Scheduler::NoteFailure(const absl::Status& error, std::string op) {
  const uint64_t number = Sequencer::Lock(*sequencer_).NextNumber();
  auto failure = MakeRef<Failure>(error, *sequencer_, number);
  unheard_.Add(failure, std::move(op));
  return failure;
}

std::vector<Ref<Job>> Scheduler::Unfinished() {
  const std::lock_guard lock(mutex_);
  return {jobs_.begin(), jobs_.end()};
}

std::vector<Ref<Task>> Scheduler::Needed() {
  const std::vector<Ref<Job>> jobs = Unfinished();
  std::vector<Task*> with_effects;
  for (const Ref<Job>& job : jobs) {
    if (job->has_effects_ && job->issued_ && job->runnable_) with_effects.push_back(job.get());
  }
  return Task::Prerequisites(with_effects);
}

absl::Status Scheduler::Wait() {
  const std::vector<Ref<Job>> jobs = Unfinished();
  if (std::ranges::any_of(jobs, [](const Ref<Job>& job) { return RunningTask::Has(*job); }))
    return WaitsForItself();
  // Once the newest has finished, most have, and this thread need not wake for each.
  // A synchronous call has a caller of its own, who may be waiting for this thread.
  for (const Ref<Job>& job : std::views::reverse(jobs)) {
    if (!job->turn_) GW_RETURN_IF_ERROR(job->finished_.async().Await().status());
  }
  return absl::OkStatus();
}

void Scheduler::Drain() {
  while (backlog_.Drain()) {
    const std::vector<Ref<Task>> needed = Needed();
    // Nobody is serving the queue. This thread's own objects may be gone, so another stands in.
    bool ran = false;
    const auto stand_in = [&] {
      for (const Ref<Task>& task : needed) ran |= task->RunIfQueued();
    };
    if (!needed.empty()) std::thread(stand_in).join();
    if (ran || (!needed.empty() && backlog_.num_active() != 0)) continue;
    for (std::vector<Ref<Job>> jobs = Unfinished(); !jobs.empty(); jobs.pop_back()) {
      if (jobs.back()->has_effects_ && jobs.back()->issued_)
        jobs.back()->Cancel("was cancelled: the process exited while it waited for an input");
    }
    break;
  }
  unheard_.Report();
}

void Scheduler::Shutdown(absl::AnyInvocable<void() &&> then) {
  closed_ = true;
  {
    std::vector<Ref<Job>> jobs = Unfinished();
    const std::vector<Ref<Task>> needed = Needed();
    std::set<const Task*> kept;
    for (const Ref<Task>& task : needed) kept.insert(task.get());
    // Newest first, so that cancelling one job does not clear the way for the next.
    for (; !jobs.empty(); jobs.pop_back()) {
      if (jobs.back()->issued_ && !kept.contains(jobs.back().get()))
        jobs.back()->Cancel(Job::kRuntimeDestroyed);
    }
  }
  bypasses_queue_ = true;
  const std::shared_ptr<void> ending(
      nullptr, [self = shared_from_this(), then = std::move(then)](void* /*null*/) mutable {
        std::unique_lock lock(self->mutex_);
        std::shared_ptr<WorkQueue> queue = std::move(self->queue_);
        lock.unlock();
        queue = nullptr;
        self->unheard_.Report();
        std::move(then)();
      });
  const std::vector<Ref<Job>> jobs = Unfinished();
  for (const Ref<Job>& job : jobs) job->RunIfQueued();
  for (const Ref<Job>& job : jobs) {
    const Async<Job::Unit> finished = job->finished_.async();
    if (!finished.Await().ok()) finished.OnReady([ending](const absl::StatusOr<Job::Unit>&) {});
  }
}

bool Scheduler::WasIdle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock.owns_lock() && jobs_.empty();
}

void Scheduler::Submit(Job& job) {
  // Either Shutdown sees the first of these, or this sees the second.
  job.queued_ = true;
  if (bypasses_queue_) return void(job.Run());
  std::unique_lock lock(mutex_);
  const std::shared_ptr<WorkQueue> queue = queue_;
  lock.unlock();
  if (!queue) return;
  const auto queued = Ref<Job>::Share(&job);
  // Cancelling does nothing once the job has run.
  absl::Cleanup unless_run = [queued] { queued->Cancel("was dropped by the work queue"); };
  GuardedInBackground("WorkQueue::Submit", [&] {
    queue->Submit([queued, unless_run = std::move(unless_run)]() mutable {
      if (queued->scheduler_->Park(*queued)) return std::move(unless_run).Cancel();
      queued->Run();
    });
  });
}

bool Scheduler::Park(Job& job) {
  if (!backlog_.flooded() || job.made_.inherited()) [[likely]] {
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (job.started_) return false;
  const Ref<Job>& oldest =
      *std::ranges::find_if(jobs_, [](const Ref<Job>& each) { return each->ticket_ != 0; });
  // One that has started and is not active is waiting, perhaps for this.
  if (oldest.get() == &job || (oldest->started_ && backlog_.num_active() == 0)) return false;
  parked_.emplace(job.number(), Ref<Job>::Share(&job));
  return true;
}

void Scheduler::Remove(Job& job) {
  // Two for one lets the parked jobs take up all the threads again.
  std::array<Ref<Job>, 2> resumed;
  {
    const std::lock_guard lock(mutex_);
    jobs_.erase(job.position_);
    if (parked_.empty()) [[likely]] {
      return;
    }
    parked_.erase(job.number());
    for (Ref<Job>& next : resumed) {
      if (!parked_.empty()) next = std::move(parked_.extract(parked_.begin()).mapped());
    }
  }
  for (Ref<Job>& next : resumed) {
    if (next) RunFlat([next = std::move(next)] { next->scheduler_->Submit(*next); });
  }
}

}  // namespace gangway::internal
