// Keeps `exit` from dropping ops, or destroying their frameworks' globals under them.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <vector>

#include "host_runtime/internal/base/fork.h"
#include "scheduler.h"

namespace gangway::internal {
namespace {

struct ExitList {
  std::vector<std::pair<std::weak_ptr<Scheduler>, pid_t>> schedulers;
  std::set<std::string, std::less<>> plugins;
};

void DrainAll() {
  const auto schedulers = std::exchange(ProcessWide<ExitList>::Locked()->schedulers, {});
  for (const auto& [weak, process] : schedulers) {
    if (process != getpid()) continue;  // a forked child has none of its threads
    if (const std::shared_ptr<Scheduler> scheduler = weak.lock()) scheduler->Drain();
  }
}

// `exit` destroys its thread's objects before any global. An `atexit` handler runs after the
// globals that were made since, and frameworks make some on first use. So one serves only an exit
// from another thread, whose own end means nothing.
bool GuardIfMainThread() {
  struct Guard {
    ~Guard() { DrainAll(); }
  };
  if (syscall(SYS_gettid) != getpid()) return false;
  thread_local const Guard guard;
  return true;
}

[[maybe_unused]] const bool kGuardedFromTheStart = GuardIfMainThread();

}  // namespace

void DrainAtExit(std::weak_ptr<Scheduler> scheduler) {
  GuardIfMainThread();
  DrainBeforeGlobalsOf("");
  const ProcessWide<ExitList>::Locked list;
  std::erase_if(list->schedulers, [](const auto& each) { return each.first.expired(); });
  list->schedulers.emplace_back(std::move(scheduler), getpid());
}

void DrainBeforeGlobalsOf(std::string_view plugin) {
  if (ProcessWide<ExitList>::Locked()->plugins.emplace(plugin).second) std::atexit(DrainAll);
}

}  // namespace gangway::internal
