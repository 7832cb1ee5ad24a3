#include "staging.h"

#include <algorithm>

#include "host_runtime/internal/memory/buffer_state.h"
#include "host_runtime/internal/memory/late_release.h"

namespace gangway::internal {
namespace {

// Enough that the host can fill one slot while the device drains others, for a few transfers.
constexpr size_t kNumSlots = 16;
// One core copies more slowly than the bus does.
constexpr int kMostCopiers = 4;
constexpr size_t kWidestUnit = 16;
static_assert(StagingPool::kMinBytes == kNumSlots * kWidestUnit);

}  // namespace

void WhenDoneOrNow(Stream& stream, Events events, bool awaited, LateRelease callback) {
  if (!awaited) return GuardedWhenDone(stream, std::move(events), std::move(callback));
  absl::Status status;
  for (const Ref<Event>& event : events) status.Update(event->Wait());
  std::move(callback)(std::move(status));
}

// Held by whatever has work left to do for the transfer. The last to let go sets its result.
class StagingPool::Job : public std::enable_shared_from_this<Job> {
 public:
  Job(std::shared_ptr<StagingPool> pool, StagedTransfer transfer)
      : pool_(std::move(pool)), transfer_(std::move(transfer)) {}

  ~Job() {
    // Whoever sees the result may expect the source to have been let go.
    transfer_.start = nullptr;
    transfer_.finish = nullptr;
    status_.ok() ? promise_.Set(std::move(transfer_.result)) : promise_.Set(status_);
  }

  Async<DenseTensor> result() const { return promise_.async(); }

  // Starts the next chunk in `slot`. One call at a time is in progress.
  void Step(Ref<Buffer> slot) {
    if (!slot) {
      absl::StatusOr<Ref<Buffer>> allocated = Buffer::Allocate(pool_->slot_bytes_, pool_->pinned_);
      if (!Note(allocated.status())) return pool_->Release(nullptr);
      slot = *std::move(allocated);
    }
    const int64_t total = static_cast<int64_t>(transfer_.result.size_bytes()) / transfer_.unit;
    const int64_t count =
        std::min(total - next_, static_cast<int64_t>(slot->size()) / transfer_.unit);
    const uintptr_t origin = reinterpret_cast<uintptr_t>(slot->data()) - next_ * transfer_.unit;
    const StagedTransfer::Chunk chunk = {*slot, reinterpret_cast<void*>(origin), next_, count,
                                         pool_->cpu_};
    next_ += count;
    const bool started = Note(transfer_.start(chunk));

    // A failed start may still have queued work on the slot. Pinned memory is not stream-ordered,
    // so asking for its conflicts cannot fail.
    Events pending = *slot->allocation()->Conflicts(Access::kWrite, nullptr);
    WhenDoneOrNow(*transfer_.stream, std::move(pending),
                  transfer_.awaited && transfer_.finish && count == total,
                  [pool = pool_, slot = std::move(slot), chunk,
                   job = started && transfer_.finish ? shared_from_this() : nullptr](
                      const absl::Status& status) mutable {
                    if (job && job->Note(status)) job->transfer_.finish(chunk);
                    // A dead device's events would fail the slot's next transfer.
                    if (!status.ok()) slot = nullptr;
                    pool->Release(std::move(slot));
                  });
    if (started && next_ < total) pool_->Acquire(shared_from_this());
  }

 private:
  // Returns whether all is still well.
  bool Note(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    status_.Update(status);
    return status_.ok();
  }

  const std::shared_ptr<StagingPool> pool_;
  StagedTransfer transfer_;
  int64_t next_ = 0;
  Promise<DenseTensor> promise_;
  std::mutex mutex_;
  absl::Status status_;
};

StagingPool::StagingPool(Ref<Allocator> pinned, size_t bytes)
    : pinned_(std::move(pinned)),
      slot_bytes_(bytes / kMinBytes * kWidestUnit),
      copiers_(MakeThreadPool(kMostCopiers - 1)),
      cpu_{.team = {copiers_, std::min(AvailableCores(), kMostCopiers)}},
      free_slots_(kNumSlots) {}

Async<DenseTensor> StagingPool::Run(StagedTransfer transfer) {
  auto job = std::make_shared<Job>(shared_from_this(), std::move(transfer));
  Async<DenseTensor> result = job->result();
  Acquire(std::move(job));
  return result;
}

void StagingPool::Acquire(std::shared_ptr<Job> job) {
  std::unique_lock lock(mutex_);
  if (free_slots_.empty()) return waiting_.push_back(std::move(job));
  Ref<Buffer> slot = std::move(free_slots_.back());
  free_slots_.pop_back();
  lock.unlock();
  RunFlat([job = std::move(job), slot = std::move(slot)]() mutable { job->Step(std::move(slot)); });
}

void StagingPool::Release(Ref<Buffer> slot) {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) return free_slots_.push_back(std::move(slot));
  std::shared_ptr<Job> job = std::move(waiting_.front());
  waiting_.pop_front();
  lock.unlock();
  RunFlat([job = std::move(job), slot = std::move(slot)]() mutable { job->Step(std::move(slot)); });
}

}  // namespace gangway::internal
