#include "host_runtime/internal/base/fork.h"

#include <pthread.h>

#include <mutex>
#include <set>

namespace gangway::internal {
namespace {

struct ForkWatch {
  // Never destroyed: runtimes may outlive static destructors.
  static ForkWatch& Get() {
    static auto* const kInstance = new ForkWatch;
    return *kInstance;
  }

  ForkWatch() {
    pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                   [] { Get().EnterChild(); });
  }

  void EnterChild() {
    ++forks;
    for (ClearedByFork* flag : flags) flag->set(false);
    mutex.unlock();
  }

  std::atomic<uint32_t> forks{0};
  std::mutex mutex;
  std::set<ClearedByFork*> flags;
};

}  // namespace

uint32_t ForkStamp::Forks() { return ForkWatch::Get().forks.load(std::memory_order_relaxed); }

ClearedByFork::ClearedByFork(bool value) : value_(value) {
  ForkWatch& watch = ForkWatch::Get();
  const std::lock_guard lock(watch.mutex);
  watch.flags.insert(this);
}

ClearedByFork::~ClearedByFork() {
  ForkWatch& watch = ForkWatch::Get();
  const std::lock_guard lock(watch.mutex);
  watch.flags.erase(this);
}

}  // namespace gangway::internal
