#include "device_fence.h"

#include "absl/cleanup/cleanup.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway::internal {

absl::StatusOr<Ref<Event>> CudaDeviceFence::Record() {
  Driver& driver = context_->driver();
  return own_->Submit({}, [&]() -> absl::Status {
    if (blocks()) {
      const BlockingScope blocking;
      return context_->RunRelaxed([&] { return GW_CUDA(driver, CtxSynchronize); });
    }
    GW_ASSIGN_OR_RETURN(CUevent event, context_->TakeEvent());
    const absl::Cleanup give_back = [&] { context_->GiveEvent(event); };
    GW_RETURN_IF_ERROR(GW_CUDA(driver, CtxRecordEvent, context_->native(), event));
    return GW_CUDA(driver, StreamWaitEvent, Native(*own_), event, 0);
  });
}

absl::Status CudaDeviceFence::Follow(Stream& stream) {
  GW_ASSIGN_OR_RETURN(const Ref<Event> queued, stream.Record());
  if (blocks()) return queued->Wait();
  return stream.Run([&] {
    return GW_CUDA(context_->driver(), CtxWaitEvent, context_->native(),
                   static_cast<CUevent>(queued->native()));
  });
}

size_t ReturnedMemory::Add(Ref<Allocation> allocation, std::shared_ptr<void> outsider) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[allocation.get()];
  if (!entry.allocation) {
    bytes_ += allocation->size();
    entry.allocation = std::move(allocation);
  }
  if (outsider) entry.outsiders.push_back(std::move(outsider));
  return bytes_;
}

bool ReturnedMemory::empty() {
  const std::lock_guard lock(mutex_);
  return entries_.empty();
}

absl::Status ReturnedMemory::FenceAndRelease(DeviceFence& fence) {
  std::unique_lock lock(mutex_);
  const std::map<const Allocation*, Entry> entries = std::exchange(entries_, {});
  bytes_ = 0;
  lock.unlock();
  const absl::StatusOr<Ref<Event>> after = fence.Record();
  const bool unknown = !after.ok() && !Driver::IsLoss(after.status());
  for (const auto& [key, entry] : entries) {
    if (unknown) Add(entry.allocation, nullptr);
    if (after.ok()) entry.allocation->RecordForeignUse(*after);
    for (const std::shared_ptr<void>& outsider : entry.outsiders) {
      unknown ? void(Add(entry.allocation, outsider))
              : entry.allocation->RemoveOutsider(outsider.get());
    }
  }
  return after.status();
}

}  // namespace gangway::internal
