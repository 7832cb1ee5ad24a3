// What a thread is doing for the library, which decides what it may wait for.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_RUNNING_TASK_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_RUNNING_TASK_H_

#include <atomic>
#include <utility>
#include <vector>

#include "ordering.h"

namespace gangway::internal {

// While one exists, its task cannot finish until this thread goes on. They nest.
class RunningTask {
 public:
  // kWithinOuter is for a synchronous call that the enclosing task makes.
  enum class Role : uint8_t { kAlone, kWithinOuter };

  // `num_active` counts it, except while it is paused.
  RunningTask(Task& task, std::atomic<int>& num_active, Role role = Role::kAlone);
  ~RunningTask();
  RunningTask(const RunningTask&) = delete;
  RunningTask& operator=(const RunningTask&) = delete;

  static bool Any() { return innermost_ != nullptr; }
  static bool Has(const Task& task);

  // The running task, if any, whose claims allow `use`. A synchronous call that the task makes is a
  // part of it, and must not queue behind the claims of later tasks.
  static const Task* HolderOf(const Task::Use& use);
  // Ends that for this thread's tasks: they have issued work which such a call must come after.
  static void NoteIssued();

  // While one exists, this thread's tasks are known to wait for `awaited`.
  class Awaiting {
   public:
    explicit Awaiting(Task& awaited);
    ~Awaiting();
    Awaiting(const Awaiting&) = delete;
    Awaiting& operator=(const Awaiting&) = delete;

   private:
    std::vector<std::pair<Task*, Task*>> earlier_;  // each of the tasks, and what it awaited before
  };

  // While one exists, this thread's tasks do not count as active.
  class Paused {
   public:
    Paused() { Count(-1); }
    ~Paused() { Count(+1); }
    Paused(const Paused&) = delete;
    Paused& operator=(const Paused&) = delete;

   private:
    static void Count(int change);
  };

 private:
  static inline thread_local constinit RunningTask* innermost_ = nullptr;

  Task& task_;
  std::atomic<int>& num_active_;
  const Role role_;
  RunningTask* const outer_;
  bool has_issued_ = false;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_RUNNING_TASK_H_
