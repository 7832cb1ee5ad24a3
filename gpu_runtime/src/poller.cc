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
    const uint64_t ticket = OnOwnThread() ? running_ticket_ : ++last_ticket_;
    tickets_.insert(ticket);
    added_.push_back({std::move(events), std::move(callback), ticket});
    if (!thread_.joinable()) thread_ = std::thread([self = shared_from_this()] { self->Run(); });
    wake_.notify_one();
  }

  void Flush() {
    std::unique_lock lock(mutex_);
    if (OnOwnThread()) return;
    const uint64_t ticket = last_ticket_;
    finished_.wait(lock, [&] { return tickets_.empty() || *tickets_.begin() > ticket; });
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    wake_.notify_one();
    if (!thread_.joinable()) return;
    if (OnOwnThread()) return thread_.detach();
    std::thread thread = std::move(thread_);
    lock.unlock();
    thread.join();
  }

 private:
  struct Entry {
    Events events;  // those not yet seen to finish
    Callback callback;
    uint64_t ticket;
    absl::Status status;
  };
  // For each stream, the earliest position that this round found unfinished.
  using Unfinished = std::map<const Stream*, uint64_t>;

  bool OnOwnThread() const { return thread_.get_id() == std::this_thread::get_id(); }

  static bool Poll(Entry& entry, Unfinished& unfinished) {
    for (; !entry.events.empty(); entry.events.pop_back()) {
      const Event& event = *entry.events.back();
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

  // Returns whether any callback ran.
  bool RunFinished(std::list<Entry>& entries) {
    bool progressed = false;
    Unfinished unfinished;
    for (auto entry = entries.begin(); entry != entries.end();) {
      const uint64_t ticket = running_ticket_ = entry->ticket;
      if (!Poll(*entry, unfinished)) {
        ++entry;
        continue;
      }
      std::move(entry->callback)(entry->status);
      entry = entries.erase(entry);
      progressed = true;
      const std::lock_guard lock(mutex_);
      tickets_.erase(tickets_.find(ticket));
      finished_.notify_all();
    }
    return progressed;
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
          RunFinished(entries) ? kShortestPause : std::min(pause + pause / kGrowth, kLongestPause);
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable finished_;
  std::list<Entry> added_;
  std::multiset<uint64_t> tickets_;  // of every entry that is not finished with
  uint64_t last_ticket_ = 0;
  uint64_t running_ticket_ = 0;  // only the poller's thread uses it
  bool stopping_ = false;
  std::thread thread_;
};

Poller::Poller() : loop_(std::make_shared<Loop>()) {}

Poller::~Poller() { loop_->Stop(); }

void Poller::WhenDone(Events events, Callback callback) {
  loop_->Add(std::move(events), std::move(callback));
}

void Poller::Flush() { loop_->Flush(); }

}  // namespace gangway::internal
