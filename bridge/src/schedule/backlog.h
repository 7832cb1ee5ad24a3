// Back-pressure: counts the jobs that need only time to finish and the bytes that jobs hold, and
// holds back who issues more.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_BACKLOG_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_BACKLOG_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "absl/types/span.h"
#include "host_runtime/internal/base/trace.h"

namespace gangway::internal {

// Waiting helps only while the counted jobs drain, and they may turn out to need the waiting
// thread: to set a promise inside a conversion, or to serve the embedder's queue. So when no job
// has been active for a while, those counted so far are written off.
class Backlog {
 public:
  // Stands for a counted job. Never 0.
  using Ticket = uint64_t;

  // Memory that a job will read.
  struct Input {
    const void* key;  // the same for the same memory
    size_t bytes;     // 0 for a result that is not there yet
  };

  // See RuntimeOptions.
  Backlog(size_t limit, size_t byte_limit, std::function<bool()> interrupted)
      : limit_(limit), byte_limit_(byte_limit), interrupted_(std::move(interrupted)) {}

  Ticket Add();
  // Call it for every job that finishes, with 0 for one that was never counted.
  void Remove(Ticket ticket);
  void Hold(absl::Span<const Input> inputs);
  void Release(absl::Span<const Input> inputs);
  // Gives the size of a result that jobs may be holding.
  void NoteResult(Input result);
  // Whether results are being made faster than they are read, and have filled the room.
  bool flooded() const { return flooded_.load(std::memory_order_relaxed); }

  // If it is over a limit, blocks until an eighth of each is free again.
  void WaitForRoom(Tracer* tracer);
  // Blocks until the count is 0. Gives up on jobs that need this thread or that do not end. Returns
  // false if it was interrupted, or this thread must not wait.
  bool Drain();

  // For RunningTask.
  std::atomic<int>& num_active() { return num_active_; }

 private:
  struct Held {
    size_t jobs = 0;
    size_t bytes = 0;
    bool is_result = false;
  };

  // These need the lock.
  bool Within(size_t limit, size_t byte_limit) const;
  bool HasRoom() const;
  void Resize(Held& held, size_t bytes);

  bool Interrupted() const;
  void WriteOff();

  const size_t limit_;
  const size_t byte_limit_;
  const std::function<bool()> interrupted_;
  std::atomic<int> num_active_{0};
  std::atomic<bool> flooded_{false};

  std::mutex mutex_;
  std::condition_variable room_;
  size_t count_ = 0;
  std::unordered_map<const void*, Held> held_;
  size_t bytes_ = 0;
  size_t result_bytes_ = 0;  // among those
  Ticket ticket_ = 1;        // of the jobs that are counted now
  uint64_t num_finished_ = 0;
  bool stuck_ = false;  // whether no job has finished since the last write-off
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_BACKLOG_H_
