// Which threads may be made to wait, and how a thread pool makes up for a worker that does.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_BLOCKING_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_BLOCKING_H_

#include <chrono>

namespace gangway::internal {

// While one exists on a worker of MakeThreadPool, that worker does not count against the pool's
// size. Elsewhere it does nothing.
class BlockingScope {
 public:
  BlockingScope();
  ~BlockingScope();
  BlockingScope(const BlockingScope&) = delete;
  BlockingScope& operator=(const BlockingScope&) = delete;
};

// Whether this thread is a worker of MakeThreadPool.
bool IsPoolWorker();
// Whether it is that, or inside a task or a continuation. Other work may be waiting for such a one.
bool IsLibraryThread();

// Has this thread, if it is a pool's worker, stay awake for a moment once its work is done. For a
// helper of a loop: loops come one after another, and waking it would take much of the next.
void StayAwake();

// Spins until `done()`, but for no longer than it takes to put a thread to sleep and wake it.
template <typename Done>
void SpinUntil(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(60);
  while (!done() && std::chrono::steady_clock::now() < deadline) {
  }
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_BLOCKING_H_
