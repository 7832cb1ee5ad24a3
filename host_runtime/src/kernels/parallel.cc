#include "host_runtime/internal/kernels/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

// A helper may start long after the loop has ended. So it shares this, and touches the body and the
// queue only while it holds a range, which the caller waits for.
class SharedLoop : public std::enable_shared_from_this<SharedLoop> {
 public:
  SharedLoop(WorkQueue& queue, int64_t threads, int64_t count, int64_t grain, Team::Body body)
      : queue_(queue), body_(body), count_(count), grain_(grain), shares_(threads) {
    const int64_t size = count / grain / threads * grain;
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].next = i * size;
      shares_[i].end = i + 1 == threads ? count : (i + 1) * size;
    }
  }

  // A member starts on its own share, which its cache may have from the last loop, and then helps
  // with the others. One that finds work asks for `recruits` more, so a busy queue is given next to
  // nothing.
  void Join(size_t member, int recruits) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(member + i) % shares_.size()];
      for (int64_t begin = share.next.load(); begin < share.end;) {
        // Long ranges first save trips to this counter, and short ones last end together.
        const int64_t grains = std::max<int64_t>((share.end - begin) / grain_ / 2, 1);
        const int64_t end = std::min(share.end, begin + grains * grain_);
        if (!share.next.compare_exchange_weak(begin, end)) continue;
        for (; recruits > 0; --recruits) Recruit();
        body_(begin, end);
        if (done_.fetch_add(end - begin) + end - begin == count_) done_.notify_one();
        begin = share.next.load();
      }
    }
  }

  void Wait() const {
    SpinUntil([&] { return done_.load() == count_; });
    for (int64_t done = done_.load(); done != count_; done = done_.load()) done_.wait(done);
  }

 private:
  struct Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void Recruit() {
    const size_t member = members_++;
    if (member >= shares_.size()) return;
    // A queue that cannot take the work only leaves more for those who are here.
    GuardedInBackground("WorkQueue::Submit", [&] {
      queue_.Submit([self = shared_from_this(), member] {
        self->Join(member, /*recruits=*/2);
        StayAwake();
      });
    });
  }

  WorkQueue& queue_;
  const Team::Body body_;
  const int64_t count_;
  const int64_t grain_;
  std::vector<Share> shares_;
  std::atomic<size_t> members_{1};
  std::atomic<int64_t> done_{0};
};

}  // namespace

int AvailableCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void Team::ForEachRange(int64_t count, int64_t grain, Body body) const {
  if (Borrowed::innermost_ != nullptr) {
    const auto run = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Body*>(context))(begin, end);
    };
    return Borrowed::innermost_(count, grain, run, &body);
  }
  // Waking a thread takes about as long as a grain does.
  const int64_t threads = std::min<int64_t>(size, count / grain / 2);
  const bool alone = threads < 2 || (only_for_workers && !IsPoolWorker());
  const std::shared_ptr<WorkQueue> helpers = alone ? nullptr : queue.lock();
  if (!helpers) return body(0, count);
  const auto loop = std::make_shared<SharedLoop>(*helpers, threads, count, grain, body);
  loop->Join(/*member=*/0, /*recruits=*/1);
  loop->Wait();
}

}  // namespace gangway::internal
