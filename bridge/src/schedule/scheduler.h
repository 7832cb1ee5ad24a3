// A runtime's unfinished jobs: where they run, and how they end.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_SCHEDULER_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_SCHEDULER_H_

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <string_view>
#include "backlog.h"
#include "gangway/runtime.h"
#include "unheard.h"

namespace gangway::internal {

class Job;

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // Takes the work queue and the callbacks out of `options`.
  Scheduler(RuntimeOptions& options, std::shared_ptr<Tracer> tracer);
  ~Scheduler();

  Sequencer& sequencer() const { return *sequencer_; }
  UnheardFailures& unheard() { return unheard_; }
  // For a write or a stateful op that has failed with no job.
  Ref<Failure> NoteFailure(const absl::Status& error, std::string op);

  // Blocks until the jobs issued so far have finished. Fails if one of them needs this thread.
  absl::Status Wait();
  // For exit. Lets the runnable jobs finish, unless they need this thread or are pure and do not
  // end. Reports the writes and stateful ops that have failed, or will now never run.
  void Drain();
  // Finishes the runnable writes and stateful ops, and what they need. Cancels all other jobs that
  // have not started, and all later ones. Waits for the rest, lets go of the queue and calls
  // `then`. If a job needs this thread, those last two follow that job's end.
  void Shutdown(absl::AnyInvocable<void() &&> then);
  // For a forked child: whether the parent had no job, and no thread in the middle of ending one.
  bool WasIdle();

 private:
  friend class Job;

  std::vector<Ref<Job>> Unfinished();
  // The runnable jobs with effects, and all that they wait for, in issue order.
  std::vector<Ref<Task>> Needed();
  // Gives a job whose turn has come to the queue.
  void Submit(Job& job);
  // While results flood the backlog, only the oldest job may make more. The others wait here.
  bool Park(Job& job);
  void Remove(Job& job);

  const Ref<Sequencer> sequencer_;
  Backlog backlog_;
  UnheardFailures unheard_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> bypasses_queue_{false};  // which may have stopped, or need the closing thread
  std::mutex mutex_;
  std::shared_ptr<WorkQueue> queue_;
  std::list<Ref<Job>> jobs_;
  std::map<uint64_t, Ref<Job>> parked_;
};

// ---- In exit.cc ----

// Has `exit` begin by draining the scheduler, if that still exists.
void DrainAtExit(std::weak_ptr<Scheduler> scheduler);
// Call it when a plugin has loaded, whose globals the draining must come before.
void DrainBeforeGlobalsOf(std::string_view plugin);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_SCHEDULER_H_
