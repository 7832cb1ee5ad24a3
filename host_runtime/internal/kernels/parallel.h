// Shares a loop between the calling thread and whichever threads of a work queue are free.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_PARALLEL_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_PARALLEL_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "gangway/work_queue.h"

namespace gangway::internal {

// The cores that this thread may run on.
int AvailableCores();

struct Team {
  using Body = absl::FunctionRef<void(int64_t begin, int64_t end)>;

  // Calls `body` on ranges that together cover [0, count) once, and returns when all have ended.
  // Each begins at a multiple of `grain`. The caller does whatever nobody else has begun, so the
  // queue may be busy, may drop work, and may be the one that the caller runs on. `body` must not
  // throw, or wait for other work.
  void ForEachRange(int64_t count, int64_t grain, Body body) const;

  // While one exists, this thread's loops run on a framework's threads, which would otherwise spin
  // on the cores that the queue's need.
  class Borrowed {
   public:
    using Loop = void (*)(int64_t count, int64_t grain,
                          void (*body)(int64_t begin, int64_t end, void* context), void* context);

    explicit Borrowed(Loop loop) : outer_(std::exchange(innermost_, loop)) {}
    Borrowed(const Borrowed&) = delete;
    Borrowed& operator=(const Borrowed&) = delete;
    ~Borrowed() { innermost_ = outer_; }

   private:
    friend struct Team;

    static inline thread_local constinit Loop innermost_ = nullptr;
    const Loop outer_;
  };

  std::weak_ptr<WorkQueue> queue;  // with none, the caller works alone
  int size = 1;                    // the most threads in one loop, the caller included
  // Only a pool's worker gets help. That keeps a synchronous call from starting the default pool.
  bool only_for_workers = false;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_KERNELS_PARALLEL_H_
