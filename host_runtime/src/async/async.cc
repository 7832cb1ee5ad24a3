#include "gangway/async.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <list>

#include "host_runtime/internal/async/running_task.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/base/trace.h"

namespace gangway::internal {
namespace {

// Non-null while this thread is inside RunFlat. A list, because an empty one allocates nothing.
thread_local std::list<Continuation>* postponed = nullptr;

// Destroys the continuation too, since what it holds may be a promise that sets off more.
void RunAndDrop(Continuation continuation) noexcept { std::move(continuation)(); }

void RunPostponed() {
  while (postponed != nullptr && !postponed->empty()) {
    Continuation next = std::move(postponed->front());
    postponed->pop_front();
    RunAndDrop(std::move(next));
  }
}

}  // namespace

void RunFlat(Continuation continuation) {
  if (postponed != nullptr) return postponed->push_back(std::move(continuation));
  std::list<Continuation> queue;
  postponed = &queue;
  RunAndDrop(std::move(continuation));
  RunPostponed();
  postponed = nullptr;
}

bool IsLibraryThread() { return postponed != nullptr || RunningTask::Any() || IsPoolWorker(); }

[[gnu::cold, gnu::noinline]] absl::Status CaughtException() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& exception) {
    return absl::UnknownError(Cat("a callback threw: ", exception.what()));
  } catch (...) {
    return absl::UnknownError("a callback threw something other than a std::exception");
  }
}

[[gnu::cold, gnu::noinline]] void PrintBackgroundError(const absl::Status& error,
                                                       std::string_view what) {
  const absl::Status shown = what.empty() ? error : Annotate(error, what);
  std::fprintf(stderr, "gangway: %s\n", shown.ToString().c_str());
}

absl::Status LostInFork() {
  return absl::FailedPreconditionError(
      "this needs work that was pending when the process forked, and only the parent runs that. "
      "Wait for results before forking, or start the child as a new program.");
}

absl::Status WaitsForItself() {
  return absl::FailedPreconditionError(
      "this wait would never end: it needs an op that cannot finish until the waiting thread goes "
      "on. Wait outside the op's kernel, or continue in OnReady.");
}

AsyncStateBase::AsyncStateBase(Task* setter) : forks_(ForkStamp::Forks()), setter_(setter) {}

bool AsyncStateBase::inherited() const { return forks_ != ForkStamp::Forks(); }

void AsyncStateBase::WhenReady(Continuation continuation) {
  if (!ready() && !inherited()) {
    const std::lock_guard lock(mutex_);
    if (!ready()) return waiting_.push_back(std::move(continuation));
  }
  std::move(continuation)();
}

void AsyncStateBase::Publish() {
  // Its continuations are the parent's to run.
  if (inherited()) return ready_.store(true, std::memory_order_release);
  decltype(waiting_) waiting;
  {
    const std::lock_guard lock(mutex_);
    ready_.store(true, std::memory_order_release);
    waiting.swap(waiting_);
  }
  ready_.notify_all();
  if (waiting.empty()) return;
  if (waiting.size() == 1) return RunFlat(std::move(waiting[0]));
  // All are queued before any runs, so that one may wait for what another sets.
  RunFlat([waiting = std::move(waiting)]() mutable {
    for (Continuation& continuation : waiting) RunFlat(std::move(continuation));
  });
}

void AsyncStateBase::Wait() {
  if (ready() || inherited()) return;
  RunPostponed();  // a continuation that waits may be waiting for one queued behind it
  if (ready()) return;
  const Ref<Task> setter = Setter();
  const TraceSpan span(setter && setter->tracer() != nullptr ? setter->tracer() : Tracer::Current(),
                       TraceCategory::kWait, "wait for a result");
  if (setter && (postponed != nullptr || RunningTask::Any())) return WaitAndHelp(*setter);
  const RunningTask::Paused paused;
  const BlockingScope blocking;
  ready_.wait(false, std::memory_order_acquire);
}

Ref<Task> AsyncStateBase::Setter() {
  const std::lock_guard lock(mutex_);
  return setter_ != nullptr && !ready() ? ShareIfAlive(setter_) : nullptr;
}

// This may be the queue's last free thread, so it runs the queued tasks that the setter needs. It
// looks again now and then, since a task that finishes can reveal an alias, and so a dependency.
void AsyncStateBase::WaitAndHelp(Task& setter) {
  constexpr std::chrono::milliseconds kShortestLook(1);
  constexpr std::chrono::milliseconds kLongestLook(128);
  const RunningTask::Awaiting awaiting(setter);
  std::promise<void> done;
  const std::future<void> woken = done.get_future();
  WhenReady([done = std::move(done)]() mutable { done.set_value(); });
  for (auto pause = kShortestLook; !ready(); pause = std::min(2 * pause, kLongestLook)) {
    std::vector<Ref<Task>> needed = Task::Prerequisites({&setter});
    // If one of those is this thread's own, the wait can never end.
    if (std::ranges::any_of(needed, [](const Ref<Task>& task) { return RunningTask::Has(*task); }))
      return;
    for (const Ref<Task>& task : std::exchange(needed, {})) {
      if (ready() || !task->RunIfQueued()) continue;
      RunPostponed();
      pause = kShortestLook;
    }
    if (ready()) return;
    const RunningTask::Paused paused;
    const BlockingScope blocking;
    woken.wait_for(pause);
  }
}

}  // namespace gangway::internal
