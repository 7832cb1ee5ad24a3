// Moves pageable memory through one bounded, reused pool of pinned slots. The driver's own "async"
// copies of pageable memory may block the caller.
#ifndef GANGWAY_GPU_RUNTIME_SRC_STAGING_H_
#define GANGWAY_GPU_RUNTIME_SRC_STAGING_H_

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "gangway/async.h"
#include "gangway/dense_tensor.h"
#include "gangway/work_queue.h"
#include "host_runtime/internal/kernels/cpu.h"
#include "host_runtime/internal/memory/late_release.h"

namespace gangway::internal {

// Stream::WhenDone. If this thread is going to block for the outcome anyway, it waits here instead,
// which is sooner than a poll would tell.
void WhenDoneOrNow(Stream& stream, Events events, bool awaited, LateRelease callback);

// One transfer, cut into chunks that each fit a slot.
struct StagedTransfer {
  struct Chunk {
    const Buffer& slot;
    // Where unit 0 would be if the slot were part of the whole, compact tensor.
    void* origin;
    int64_t first;  // in units
    int64_t count;
    const Cpu& cpu;  // for the host's half
  };

  DenseTensor result;
  int64_t unit;  // bytes
  Ref<Stream> stream;
  // Starts a chunk: queues its device work with Stream::Submit, naming the slot among its uses.
  std::function<absl::Status(const Chunk&)> start;
  // If set, runs on the host once the chunk's device work has finished.
  std::function<void(const Chunk&)> finish;
  bool awaited;  // by the thread that starts it
};

class StagingPool : public std::enable_shared_from_this<StagingPool> {
 public:
  static constexpr size_t kMinBytes = 256;

  StagingPool(Ref<Allocator> pinned, size_t bytes);

  // Gives the transfer's result when every chunk has been started, and finished if that is needed.
  // Blocks only for a small, awaited download. Chunks that find no free slot go on from the thread
  // that frees one.
  Async<DenseTensor> Run(StagedTransfer transfer);

 private:
  class Job;

  void Acquire(std::shared_ptr<Job> job);
  void Release(Ref<Buffer> slot);

  const Ref<Allocator> pinned_;
  const size_t slot_bytes_;
  const std::shared_ptr<WorkQueue> copiers_;
  const Cpu cpu_;

  std::mutex mutex_;
  std::vector<Ref<Buffer>> free_slots_;  // null for one that has not been allocated yet
  std::deque<std::shared_ptr<Job>> waiting_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_STAGING_H_
