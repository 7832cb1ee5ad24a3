#include "gangway/stream.h"

#include <algorithm>

#include "blocking.h"
#include "gangway/buffer.h"
#include "gangway/internal/status.h"

namespace gangway {

absl::StatusOr<Ref<Event>> Stream::Submit(absl::Span<const BufferUse> uses,
                                          absl::FunctionRef<absl::Status()> enqueue) {
  for (const BufferUse& use : uses) {
    if (use.buffer == nullptr) return absl::InvalidArgumentError("cannot use a null buffer");
    if (use.access == Access::kWrite && use.buffer->read_only()) {
      return absl::FailedPreconditionError("cannot write a read-only buffer. Write to a copy.");
    }
  }
  Ref<Event> event;
  GW_RETURN_IF_ERROR(RunInContext([&]() -> absl::Status {
    Events awaited;
    for (const BufferUse& use : uses) {
      GW_ASSIGN_OR_RETURN(Events conflicts, use.buffer->allocation()->Conflicts(use.access, this));
      for (Ref<Event>& conflict : conflicts) {
        if (std::ranges::count(awaited, conflict) != 0) continue;
        GW_RETURN_IF_ERROR(WaitFor(*conflict));
        awaited.push_back(std::move(conflict));
      }
    }
    // Even a failed `enqueue` may have queued something.
    absl::Status status = internal::Guarded<absl::Status>(enqueue);
    absl::StatusOr<Ref<Event>> recorded = Record();
    if (!recorded.ok()) {
      // With no event to keep the buffers alive, the work has to end before they can.
      status.Update(recorded.status());
      status.Update(Synchronize());
      return status;
    }
    event = *std::move(recorded);
    for (const BufferUse& use : uses) use.buffer->RecordUse(use.access, event);
    return status;
  }));
  return event;
}

absl::StatusOr<Ref<Event>> Stream::Record() {
  const std::lock_guard lock(record_mutex_);
  GW_ASSIGN_OR_RETURN(Ref<Event> event, RecordEvent());
  event->position_ = ++num_events_;
  return event;
}

absl::Status Stream::Finish(absl::FunctionRef<absl::Status()> wait) {
  std::unique_lock lock(record_mutex_);
  const uint64_t recorded = num_events_;
  lock.unlock();
  {
    const internal::BlockingScope blocking;
    GW_RETURN_IF_ERROR(wait());
  }
  lock.lock();
  if (recorded > num_finished_) num_finished_ = recorded;
  return absl::OkStatus();
}

absl::Status Stream::WaitFor(const Event& event) {
  if (&event.stream() == this || event.known_done()) return absl::OkStatus();
  return WaitForEvent(event);
}

absl::StatusOr<bool> Event::IsDone() const {
  if (known_done()) return true;
  GW_ASSIGN_OR_RETURN(const bool done, Query());
  if (done) done_.store(true, std::memory_order_release);
  return done;
}

absl::Status Event::Wait() const {
  if (known_done()) return absl::OkStatus();
  const internal::BlockingScope blocking;
  GW_RETURN_IF_ERROR(Block());
  done_.store(true, std::memory_order_release);
  return absl::OkStatus();
}

}  // namespace gangway
