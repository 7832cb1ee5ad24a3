#include "host_runtime/internal/async/running_task.h"

#include <ranges>

namespace gangway::internal {

RunningTask::RunningTask(Task& task, std::atomic<int>& num_active, Role role)
    : task_(task), num_active_(num_active), role_(role), outer_(std::exchange(innermost_, this)) {
  num_active_.fetch_add(1, std::memory_order_relaxed);
}

RunningTask::~RunningTask() {
  num_active_.fetch_sub(1, std::memory_order_relaxed);
  innermost_ = outer_;
}

bool RunningTask::Has(const Task& task) {
  for (const RunningTask* running = innermost_; running != nullptr; running = running->outer_) {
    if (&running->task_ == &task) return true;
  }
  return false;
}

const Task* RunningTask::HolderOf(const Task::Use& use) {
  for (const RunningTask* running = innermost_; running != nullptr && !running->has_issued_;
       running = running->role_ == Role::kWithinOuter ? running->outer_ : nullptr) {
    if (running->task_.Holds(use)) return &running->task_;
  }
  return nullptr;
}

void RunningTask::NoteIssued() {
  for (RunningTask* running = innermost_; running != nullptr; running = running->outer_)
    running->has_issued_ = true;
}

RunningTask::Awaiting::Awaiting(Task& awaited) {
  for (const RunningTask* running = innermost_; running != nullptr; running = running->outer_)
    earlier_.emplace_back(&running->task_, running->task_.SetAwaited(&awaited));
}

// Backwards, since one task may be on the stack twice.
RunningTask::Awaiting::~Awaiting() {
  for (const auto& [task, awaited] : std::views::reverse(earlier_)) task->SetAwaited(awaited);
}

void RunningTask::Paused::Count(int change) {
  for (const RunningTask* running = innermost_; running != nullptr; running = running->outer_)
    running->num_active_.fetch_add(change, std::memory_order_relaxed);
}

}  // namespace gangway::internal
