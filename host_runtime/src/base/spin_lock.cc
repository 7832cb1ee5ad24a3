#include "host_runtime/internal/base/spin_lock.h"

#include <chrono>
#include <thread>

namespace gangway::internal {

// A holder that has lost its core may not get it back from a yield, so this ends up sleeping.
void SpinLock::Contend() {
  constexpr int kSpins = 200;
  constexpr int kYields = 20;
  for (int tries = 0;
       held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire);) {
    if (tries == kSpins + kYields) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    } else if (++tries > kSpins) {
      std::this_thread::yield();
    }
  }
}

}  // namespace gangway::internal
