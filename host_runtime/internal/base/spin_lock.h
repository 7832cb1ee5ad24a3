// A lock for a few loads and stores on the path of every op. Uncontended, it costs one atomic
// exchange, where std::mutex costs two and as many calls.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SPIN_LOCK_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SPIN_LOCK_H_

#include <atomic>

namespace gangway::internal {

class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      Contend();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  void Contend();

  std::atomic<bool> held_{false};
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SPIN_LOCK_H_
