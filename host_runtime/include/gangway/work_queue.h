// Where ops run when they do not run on the thread that issued them.
#ifndef GANGWAY_WORK_QUEUE_H_
#define GANGWAY_WORK_QUEUE_H_

#include <memory>

#include "absl/functional/any_invocable.h"

namespace gangway {

// Implement this to run Gangway's work on your own threads.
class WorkQueue {
 public:
  using Work = absl::AnyInvocable<void() &&>;

  virtual ~WorkQueue() = default;

  // Runs `work` once, on any thread, in any order. Work may block. Called from any thread, workers
  // included. Work that is destroyed without having run fails the op that it belongs to.
  virtual void Submit(Work work) = 0;
};

// Runs up to `num_threads` pieces of work at once, or one per core if that is 0. Threads start when
// first needed, and up to 64 that wait in Await are made up for. Destroying it finishes all work.
// In a forked child it starts afresh, without the work that the parent had queued.
std::shared_ptr<WorkQueue> MakeThreadPool(int num_threads = 0);

}  // namespace gangway

#endif  // GANGWAY_WORK_QUEUE_H_
