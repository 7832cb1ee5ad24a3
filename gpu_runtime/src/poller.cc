#include "poller.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <iterator>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "gangway/work_queue.h"
#include "host_runtime/src/blocking.h"

namespace gangway::internal {
namespace {

using std::chrono::nanoseconds;

// While nothing completes, each pause between polls is 1/kGrowth longer than the last. So a long
// transfer is seen to end late by no more than about that share of its time.
constexpr nanoseconds kShortestPause = std::chrono::microseconds(10);
constexpr nanoseconds kLongestPause = std::chrono::microseconds(500);
constexpr int kGrowth = 32;

}  // namespace

class Poller::Loop : public std::enable_shared_from_this<Loop> {
 public:
  void Add(Events events, Callback callback) {
    const std::lock_guard lock(mutex_);
    // What a callback adds is part of it, as far as Flush is concerned.
    const uint64_t ticket = running_.loop == this ? running_.ticket : ++last_ticket_;
    tickets_.insert(ticket);
    added_.push_back({std::move(events), std::move(callback), ticket});
    if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
    wake_.notify_one();
  }

  void Flush() {
    if (running_.loop == this) return;
    const BlockingScope blocking;
    std::unique_lock lock(mutex_);
    const uint64_t ticket = last_ticket_;
    finished_.wait(lock, [&] { return tickets_.empty() || *tickets_.begin() > ticket; });
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    wake_.notify_one();
    std::thread thread = std::move(thread_);
    lock.unlock();
    if (thread.joinable()) thread.join();
    callers_ = nullptr;
  }

 private:
  struct Entry {
    Events events;  // dropping one can drop a user's stream, so they go with the callback
    Callback callback;
    uint64_t ticket;
    size_t num_finished = 0;
    absl::Status status;
  };
  // For each stream, the earliest position that this round found unfinished.
  using Unfinished = std::map<const Stream*, uint64_t>;

  // The callback that this thread is in.
  struct Running {
    const Loop* loop;
    uint64_t ticket;
  };
  static inline thread_local Running running_ = {};

  static bool Poll(Entry& entry, Unfinished& unfinished) {
    for (; entry.num_finished < entry.events.size(); ++entry.num_finished) {
      const Event& event = *entry.events[entry.num_finished];
      const auto known = unfinished.find(&event.stream());
      if (known != unfinished.end() && known->second <= event.position()) return false;
      const absl::StatusOr<bool> done = event.IsDone();
      entry.status.Update(done.status());
      if (done.ok() && !*done) {
        unfinished[&event.stream()] = event.position();
        return false;
      }
    }
    return true;
  }

  void Call(Entry entry) {
    running_ = {this, entry.ticket};
    entry.events.clear();
    std::move(entry.callback)(entry.status);
    entry.callback = nullptr;
    running_ = {};
    const std::lock_guard lock(mutex_);
    tickets_.erase(tickets_.find(entry.ticket));
    finished_.notify_all();
  }

  // Returns whether any entry had finished.
  bool CallFinished(std::list<Entry>& entries) {
    Unfinished unfinished;
    return 0 != entries.remove_if([&](Entry& entry) {
      if (!Poll(entry, unfinished)) return false;
      callers_->Submit([self = shared_from_this(), entry = std::move(entry)]() mutable {
        self->Call(std::move(entry));
      });
      return true;
    });
  }

  void Run() {
    std::list<Entry> entries;
    nanoseconds pause = kShortestPause;
    while (true) {
      {
        std::unique_lock lock(mutex_);
        const auto woken = [&] { return stopping_ || !added_.empty(); };
        entries.empty() ? wake_.wait(lock, woken) : void(wake_.wait_for(lock, pause, woken));
        if (stopping_) return;
        if (!added_.empty()) pause = kShortestPause;
        entries.splice(entries.end(), added_);
      }
      pause =
          CallFinished(entries) ? kShortestPause : std::min(pause + pause / kGrowth, kLongestPause);
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable finished_;
  std::list<Entry> added_;
  std::multiset<uint64_t> tickets_;  // of every entry that is not finished with
  uint64_t last_ticket_ = 0;
  bool stopping_ = false;
  std::thread thread_;
  // A callback can set off a user's continuation, which may wait for another callback. The pool
  // runs them in order, and makes up for one that waits.
  std::shared_ptr<WorkQueue> callers_ = MakeThreadPool(1);
};

Poller::Poller() : loop_(std::make_shared<Loop>()) {}

Poller::~Poller() { loop_->Stop(); }

void Poller::WhenDone(Events events, Callback callback) {
  loop_->Add(std::move(events), std::move(callback));
}

void Poller::Flush() { loop_->Flush(); }

}  // namespace gangway::internal
