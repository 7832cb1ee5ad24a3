#include "exit.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

namespace gangway::internal {
namespace {

// `exit` destroys its thread's objects before any global. An `atexit` handler would come too late:
// it runs after the globals that were made since, and frameworks make theirs on first use.
class ExitGuard {
 public:
  ExitGuard() = default;
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
  ~ExitGuard() {
    destroyed = true;
    for (const Entry& entry : entries_) {
      if (entry.process != getpid()) continue;  // a forked child has none of its threads
      if (const auto scheduler = entry.scheduler.lock()) scheduler->Drain();
    }
  }

  void Add(std::weak_ptr<Scheduler> scheduler) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.scheduler.expired(); });
    entries_.push_back({std::move(scheduler), getpid()});
  }

  static inline thread_local bool destroyed = false;

 private:
  struct Entry {
    std::weak_ptr<Scheduler> scheduler;
    pid_t process;
  };

  std::vector<Entry> entries_;
};

}  // namespace

void DrainAtExit(std::weak_ptr<Scheduler> scheduler) {
  if (syscall(SYS_gettid) != getpid() || ExitGuard::destroyed) return;
  thread_local ExitGuard guard;
  guard.Add(std::move(scheduler));
}

}  // namespace gangway::internal
