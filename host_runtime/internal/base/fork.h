// For living through a fork. ForkStamp is the check to use wherever speed does not count.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FORK_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FORK_H_

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <utility>

namespace gangway::internal {

// Says whether the process has forked since this was made or renewed, and is the child. A child has
// one thread: whatever the others were to finish or unlock stays as it is for ever.
class ForkStamp {
 public:
  // Between the program's start and this process.
  static uint32_t Forks();

  bool inherited() const { return forks_.load(std::memory_order_acquire) != Forks(); }
  void Renew() { forks_.store(Forks(), std::memory_order_release); }

 private:
  std::atomic<uint32_t> forks_{Forks()};
};

// A flag that turns false in the child of a fork. Reading it is one relaxed load.
class ClearedByFork {
 public:
  explicit ClearedByFork(bool value);
  ~ClearedByFork();
  ClearedByFork(const ClearedByFork&) = delete;
  ClearedByFork& operator=(const ClearedByFork&) = delete;

  bool get() const { return value_.load(std::memory_order_relaxed); }
  void set(bool value) { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<bool> value_;
};

// The process's one T, behind a lock that no fork leaves held. It is never destroyed.
template <typename T>
class ProcessWide {
 public:
  class Locked {
   public:
    T* operator->() const { return &Get().value_; }
    T& operator*() const { return Get().value_; }

   private:
    const std::lock_guard<std::mutex> lock_{Get().mutex_};
  };

 private:
  ProcessWide() {
    const auto unlock = [] { Get().mutex_.unlock(); };
    pthread_atfork([] { Get().mutex_.lock(); }, unlock, unlock);
  }
  static ProcessWide& Get() {
    static auto* const kInstance = new ProcessWide;
    return *kInstance;
  }

  std::mutex mutex_;
  T value_;
};

// Keeps an object for ever, where destroying it would need a thread of the parent's.
template <typename T>
void Abandon(T object) {
  std::ignore = new T(std::move(object));
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_FORK_H_
