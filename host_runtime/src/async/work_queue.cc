#include "gangway/work_queue.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/fork.h"

namespace gangway {
namespace {

// The most threads that stand in for blocked workers.
constexpr int kMaxStandIns = 64;

// Shared with the workers, because the pool's last reference may be dropped by one of them.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  explicit Workers(int limit) : max_threads_(limit + kMaxStandIns), limit_(limit) {}

  void Submit(WorkQueue::Work work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    has_work_.store(true, std::memory_order_relaxed);
    Staff();
  }

  void AdjustLimit(int change) {
    const std::lock_guard lock(mutex_);
    limit_ += change;
    Staff();
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    wake_.notify_all();
    while (!threads_.empty()) {
      std::thread thread = std::move(threads_.back());
      threads_.pop_back();
      lock.unlock();
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
      lock.lock();
    }
  }

  static inline thread_local Workers* current = nullptr;
  static inline thread_local bool stays_awake = false;

 private:
  // Sees that queued work has a thread, if the limit allows. Needs the lock.
  void Staff() {
    if (queue_.size() <= spinning_ || running_ >= limit_) return;
    if (num_threads_ < std::min(limit_, max_threads_) &&
        std::cmp_less(num_threads_ - running_, queue_.size())) {
      threads_.emplace_back([self = shared_from_this()] { self->Work(); });
      ++num_threads_;
    }
    wake_.notify_one();
  }

  void Work() {
    current = this;
    pthread_setname_np(pthread_self(), "gangway worker");
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return queue_.empty() ? stopping_ : running_ < limit_; });
      if (queue_.empty()) break;
      WorkQueue::Work work = std::move(queue_.front());
      queue_.pop_front();
      has_work_.store(!queue_.empty(), std::memory_order_relaxed);
      ++running_;
      lock.unlock();
      std::move(work)();
      work = nullptr;
      lock.lock();
      --running_;
      if (!std::exchange(stays_awake, false)) continue;
      ++spinning_;
      lock.unlock();
      // Waiting for the lock, which the submitter still holds, would be sleeping after all.
      internal::SpinUntil(
          [&] { return has_work_.load(std::memory_order_relaxed) && lock.try_lock(); });
      if (!lock.owns_lock()) lock.lock();
      --spinning_;
    }
    --num_threads_;
    wake_.notify_all();
    current = nullptr;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<WorkQueue::Work> queue_;
  std::atomic<bool> has_work_{false};  // a hint, for a worker that is spinning
  std::vector<std::thread> threads_;
  const int max_threads_;
  int limit_;
  int num_threads_ = 0;
  int running_ = 0;
  size_t spinning_ = 0;  // each of these will take work without being woken
  bool stopping_ = false;
};

class ThreadPool final : public WorkQueue {
 public:
  explicit ThreadPool(int limit)
      : limit_(limit), crew_(new Crew{std::make_shared<Workers>(limit)}) {}
  ~ThreadPool() override {
    if (crew_.load()->made.inherited()) return;
    const std::unique_ptr<Crew> crew(crew_.load());
    const internal::BlockingScope blocking;
    crew->workers->Stop();
  }

  void Submit(Work work) override {
    Crew* crew = crew_.load(std::memory_order_acquire);
    if (crew->made.inherited()) [[unlikely]] {
      auto fresh = std::make_unique<Crew>(std::make_shared<Workers>(limit_));
      if (crew_.compare_exchange_strong(crew, fresh.get())) crew = fresh.release();
    }
    crew->workers->Submit(std::move(work));
  }

 private:
  // A forked child never touches or destroys its parent's.
  struct Crew {
    std::shared_ptr<Workers> workers;
    internal::ForkStamp made;
  };

  const int limit_;
  std::atomic<Crew*> crew_;
};

}  // namespace

std::shared_ptr<WorkQueue> MakeThreadPool(int num_threads) {
  if (num_threads <= 0) num_threads = static_cast<int>(std::thread::hardware_concurrency());
  return std::make_shared<ThreadPool>(std::max(num_threads, 1));
}

bool internal::IsPoolWorker() { return Workers::current != nullptr; }

void internal::StayAwake() { Workers::stays_awake = true; }

internal::BlockingScope::BlockingScope() {
  if (Workers::current != nullptr) Workers::current->AdjustLimit(+1);
}

internal::BlockingScope::~BlockingScope() {
  if (Workers::current != nullptr) Workers::current->AdjustLimit(-1);
}

}  // namespace gangway
