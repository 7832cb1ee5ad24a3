// Back-pressure: counts the jobs that need only time to finish, and holds back who issues more.
#ifndef GANGWAY_BRIDGE_SRC_BACKLOG_H_
#define GANGWAY_BRIDGE_SRC_BACKLOG_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>

#include "host_runtime/src/trace.h"

namespace gangway::internal {

// Waiting helps only while the counted jobs drain, and they may turn out to need the waiting
// thread: to set a promise inside a conversion, or to serve the embedder's queue. So when no job
// has been active for a while, those counted so far are written off.
class Backlog {
 public:
  // Stands for a counted job. Never 0.
  using Ticket = uint64_t;

  // See RuntimeOptions.
  Backlog(size_t limit, std::function<bool()> interrupted)
      : limit_(limit), interrupted_(std::move(interrupted)) {}

  Ticket Add();
  // Call it for every job that finishes, with 0 for one that was never counted.
  void Remove(Ticket ticket);
  // If the count is over the limit, blocks until an eighth of the limit is free again.
  void WaitForRoom(Tracer* tracer);
  // Blocks until the count is 0. Gives up on jobs that need this thread or that do not end.
  void Drain();

  // For RunningTask.
  std::atomic<int>& num_active() { return num_active_; }

 private:
  bool HasRoom() const { return count_ <= limit_ - limit_ / 8; }
  bool Interrupted() const;
  void WriteOff();

  const size_t limit_;
  const std::function<bool()> interrupted_;
  std::atomic<int> num_active_{0};

  std::mutex mutex_;
  std::condition_variable room_;
  size_t count_ = 0;
  Ticket ticket_ = 1;  // of the jobs that are counted now
  uint64_t num_finished_ = 0;
  bool stuck_ = false;  // whether no job has finished since the last write-off
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_BACKLOG_H_
