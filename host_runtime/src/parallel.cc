#include "parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "blocking.h"
#include "gangway/internal/status.h"

namespace gangway::internal {
namespace {

// A helper may start long after the loop has ended. So it shares this, and touches the body and the
// queue only while it holds a range, which the caller waits for.
class SharedLoop : public std::enable_shared_from_this<SharedLoop> {
 public:
  SharedLoop(WorkQueue& queue, int64_t threads, int64_t count, int64_t grain, Team::Body body)
      : queue_(queue), body_(body), threads_(threads), count_(count), grain_(grain) {}

  // Each thread that finds work asks for `recruits` more, so a busy queue is given next to nothing.
  void Join(int recruits) {
    for (int64_t begin = next_.load(); begin < count_;) {
      // Long ranges first keep the threads on different pages, and short ones last end together.
      const int64_t grains = std::max<int64_t>((count_ - begin) / grain_ / (2 * threads_), 1);
      const int64_t end = std::min(count_, begin + grains * grain_);
      if (!next_.compare_exchange_weak(begin, end)) continue;
      for (; recruits > 0 && end < count_ && members_++ < threads_; --recruits) Recruit();
      body_(begin, end);
      const int64_t done = done_ += end - begin;
      if (done == count_) done_.notify_one();
      begin = next_.load();
    }
  }

  void Wait() const {
    for (int64_t done = done_.load(); done != count_; done = done_.load()) done_.wait(done);
  }

 private:
  void Recruit() {
    // A queue that cannot take the work only leaves more for those who are here.
    GuardedInBackground("WorkQueue::Submit", [&] {
      queue_.Submit([self = shared_from_this()] { self->Join(/*recruits=*/2); });
    });
  }

  WorkQueue& queue_;
  const Team::Body body_;
  const int64_t threads_;
  const int64_t count_;
  const int64_t grain_;
  std::atomic<int64_t> members_{1};
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> done_{0};
};

}  // namespace

int AvailableCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void Team::ForEachRange(int64_t count, int64_t grain, Body body) const {
  // Waking a thread takes about as long as a grain does.
  const int64_t threads = std::min<int64_t>(size, count / grain / 2);
  const bool alone = threads < 2 || (only_for_workers && !IsPoolWorker());
  const std::shared_ptr<WorkQueue> helpers = alone ? nullptr : queue.lock();
  if (!helpers) return body(0, count);
  const auto loop = std::make_shared<SharedLoop>(*helpers, threads, count, grain, body);
  loop->Join(/*recruits=*/1);
  loop->Wait();
}

}  // namespace gangway::internal
