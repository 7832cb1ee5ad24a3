// Which threads may be made to wait, and how a thread pool makes up for a worker that does.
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
// Whether it is that, or inside a task or a continuation. Other work may be waiting for such a one.
bool IsLibraryThread();

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_BLOCKING_H_
