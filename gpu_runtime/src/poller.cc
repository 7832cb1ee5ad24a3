#include "poller.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "gangway/work_queue.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/fork.h"
#include "host_runtime/internal/memory/late_release.h"

namespace gangway::internal {
namespace {

using std::chrono::nanoseconds;

// While nothing completes, each pause between polls is 1/kGrowth longer than the last. So a long
// transfer is seen to end late by no more than about that share of its time.
constexpr nanoseconds kShortestPause = std::chrono::microseconds(10);
constexpr nanoseconds kLongestPause = std::chrono::microseconds(500);
constexpr int kGrowth = 32;

struct UnusedMemoryPoller {
  // Never destroyed: buffers may outlive static destructors.
  static UnusedMemoryPoller& Get() {
    static auto* const kInstance = new UnusedMemoryPoller;
    return *kInstance;
  }

  std::mutex mutex;
  std::weak_ptr<Poller> poller;
};

}  // namespace

class Poller::Loop : public std::enable_shared_from_this<Loop> {
 public:
  void Add(Events events, Callback callback) {
    const std::lock_guard lock(mutex_);
    // What a callback adds is part of it, as far as Flush is concerned.
    const uint64_t ticket = running_.loop == this ? running_.ticket : ++last_ticket_;
    tickets_.insert(ticket);
    const bool ready = events.empty();
    if (ready) ready_tickets_.insert(ticket);
    added_.push_back({std::move(events), std::move(callback), ticket, ready});
    if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
    wake_.notify_one();
  }

  static bool InCallback() { return running_.loop != nullptr; }

  void Flush(bool only_ready) {
    if (running_.loop == this) return;
    const BlockingScope blocking;
    std::unique_lock lock(mutex_);
    const uint64_t ticket = last_ticket_;
    const std::multiset<uint64_t>& open = only_ready ? ready_tickets_ : tickets_;
    finished_.wait(lock, [&] { return open.empty() || *open.begin() > ticket; });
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
    bool ready;  // from the start
    size_t num_finished = 0;
    bool unanswered = false;  // a query could not tell, so the rest have to be waited for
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
      if (absl::IsAborted(done.status())) return entry.unanswered = true;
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
    for (size_t i = entry.num_finished; entry.unanswered && i < entry.events.size(); ++i) {
      const absl::Status waited = entry.events[i]->Wait();
      if (entry.status.ok() || absl::IsAborted(waited)) entry.status = waited;
    }
    entry.events.clear();
    std::move(entry.callback)(entry.status);
    entry.callback = nullptr;
    running_ = {};
    const std::lock_guard lock(mutex_);
    tickets_.erase(tickets_.find(entry.ticket));
    if (entry.ready) ready_tickets_.erase(ready_tickets_.find(entry.ticket));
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
  std::multiset<uint64_t> tickets_;        // of every entry that is not finished with
  std::multiset<uint64_t> ready_tickets_;  // of those that never had an event
  uint64_t last_ticket_ = 0;
  bool stopping_ = false;
  std::thread thread_;
  // A callback can set off a user's continuation, which may wait for another callback. The pool
  // runs them in order, and makes up for one that waits.
  std::shared_ptr<WorkQueue> callers_ = MakeThreadPool(1);
};

Poller::Poller() : loop_(std::make_shared<Loop>()) {}

Poller::~Poller() { made_.inherited() ? Abandon(loop_) : loop_->Stop(); }

void Poller::WhenDone(Events events, Callback callback) {
  if (made_.inherited()) return Abandon(std::pair(std::move(events), std::move(callback)));
  loop_->Add(std::move(events), std::move(callback));
}

void Poller::Flush() {
  if (!made_.inherited()) loop_->Flush(/*only_ready=*/false);
}

void Poller::FlushReady() {
  if (!made_.inherited()) loop_->Flush(/*only_ready=*/true);
}

std::shared_ptr<Poller> Poller::ForUnusedMemory() {
  UnusedMemoryPoller& unused = UnusedMemoryPoller::Get();
  const std::lock_guard lock(unused.mutex);
  std::shared_ptr<Poller> poller = unused.poller.lock();
  if (!poller || poller->made_.inherited()) unused.poller = poller = std::make_shared<Poller>();
  release_elsewhere.store(&ReleaseUnused, std::memory_order_release);
  return poller;
}

// A callback is no host function, and what it releases at once is covered by its own Flush.
void Poller::ReleaseUnused(Callback release) {
  std::shared_ptr<Poller> poller;
  if (!Loop::InCallback()) {
    UnusedMemoryPoller& unused = UnusedMemoryPoller::Get();
    const std::lock_guard lock(unused.mutex);
    poller = unused.poller.lock();
  }
  if (!poller) return std::move(release)(absl::OkStatus());
  Poller& target = *poller;
  target.WhenDone({}, [keep = std::move(poller), release = std::move(release)](
                          absl::Status status) mutable { std::move(release)(std::move(status)); });
}

}  // namespace gangway::internal
