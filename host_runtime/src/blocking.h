// Lets a thread pool make up for a worker that waits for other work.
#ifndef GANGWAY_HOST_RUNTIME_SRC_BLOCKING_H_
#define GANGWAY_HOST_RUNTIME_SRC_BLOCKING_H_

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

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_BLOCKING_H_
