#include "gangway/stream.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "gangway/buffer.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/base/trace.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "host_runtime/internal/memory/late_release.h"

namespace gangway {
namespace {

thread_local const Stream* entered_stream = nullptr;

// An error from a wait says that the device will touch no memory again, and an exception says no
// such thing. So the wait gets a second try.
template <typename Wait>
auto WaitDespiteException(Wait wait) {
  std::optional<decltype(wait())> result;
  internal::GuardedInBackground("waiting for a stream", [&] { result = wait(); });
  return result ? *std::move(result) : internal::Guarded<decltype(wait())>(wait);
}

// Goes to whoever takes it first: the stream that was given it, or its stand-in.
class PendingCallback {
 public:
  PendingCallback(Events events, internal::LateRelease callback)
      : events_(std::move(events)), callback_(std::move(callback)) {}

  void Call(absl::Status status, bool wait_first) {
    if (taken_.exchange(true)) return;
    for (const Ref<Event>& event : std::exchange(events_, {})) {
      if (wait_first) status.Update(event->Wait());
    }
    std::exchange(callback_, nullptr)(std::move(status));
  }

 private:
  std::atomic<bool> taken_{false};
  Events events_;
  internal::LateRelease callback_;
};

}  // namespace

absl::Status internal::GuardedSynchronize(Stream& stream) {
  return WaitDespiteException([&] { return stream.Synchronize(); });
}

void internal::GuardedWhenDone(Stream& stream, Events events, LateRelease callback) {
  const auto pending = std::make_shared<PendingCallback>(events, std::move(callback));
  const auto call = [&](bool wait_first) {
    return [=](absl::Status status) { pending->Call(std::move(status), wait_first); };
  };
  const auto hand_over = [&] { stream.WhenDone(std::move(events), call(/*wait_first=*/false)); };
  if (GuardedInBackground("Stream::WhenDone", hand_over)) return;
  release_elsewhere.load(std::memory_order_acquire)(call(/*wait_first=*/true));
}

absl::Status Stream::Run(absl::FunctionRef<absl::Status()> function) {
  return RunInContext([&] {
    const absl::Cleanup leave = [outer = std::exchange(entered_stream, this)] {
      entered_stream = outer;
    };
    return function();
  });
}

bool Stream::entered() const { return entered_stream == this; }

absl::StatusOr<Ref<Event>> Stream::Submit(absl::Span<const BufferUse> uses,
                                          absl::FunctionRef<absl::Status()> enqueue) {
  for (const BufferUse& use : uses) {
    if (use.buffer == nullptr) return absl::InvalidArgumentError("cannot use a null buffer");
    if (use.access == Access::kWrite && use.buffer->read_only()) {
      return absl::FailedPreconditionError("cannot write a read-only buffer. Write to a copy.");
    }
    if (use.buffer->device().is_added()) [[unlikely]] {
      GW_RETURN_IF_ERROR(Prepare(use));
    }
  }
  Ref<Event> event;
  const auto submit = [&]() -> absl::Status {
    Events awaited;
    for (const BufferUse& use : uses) {
      // Asking twice, as for x + x, would fence an outsider twice.
      if (&use != uses.begin() && use == *std::prev(&use)) continue;
      GW_ASSIGN_OR_RETURN(Events conflicts, use.buffer->allocation()->Conflicts(use.access, this));
      for (Ref<Event>& conflict : conflicts) {
        if (std::ranges::count(awaited, conflict) != 0) continue;
        GW_RETURN_IF_ERROR(WaitFor(*conflict));
        awaited.push_back(std::move(conflict));
      }
    }
    // Even a failed `enqueue` may have queued something.
    absl::Status status = internal::Guarded<absl::Status>(enqueue);
    internal::Tracer::NoteQueued(*this);
    absl::StatusOr<Ref<Event>> recorded = Record();
    if (!recorded.ok()) {
      // With no event to keep the buffers alive, the work has to end before they can.
      status.Update(recorded.status());
      status.Update(internal::GuardedSynchronize(*this));
      return status;
    }
    event = *std::move(recorded);
    for (const BufferUse& use : uses) use.buffer->RecordUse(use.access, event);
    return status;
  };
  GW_RETURN_IF_ERROR(internal::Guarded<absl::Status>([&] { return Run(submit); }));
  return event;
}

absl::StatusOr<Ref<Event>> Stream::Record() {
  const std::lock_guard lock(record_mutex_);
  GW_ASSIGN_OR_RETURN(Ref<Event> event,
                      internal::Guarded<absl::StatusOr<Ref<Event>>>([&] { return RecordEvent(); }));
  if (!event) return absl::InternalError("Stream::RecordEvent returned a null event");
  event->position_ = ++num_events_;
  return event;
}

absl::Status Stream::Finish(absl::FunctionRef<absl::Status()> wait) {
  std::unique_lock lock(record_mutex_);
  const uint64_t recorded = num_events_;
  lock.unlock();
  {
    const internal::TraceSpan span(internal::TraceCategory::kWait, "wait for a stream");
    const internal::BlockingScope blocking;
    GW_RETURN_IF_ERROR(wait());
  }
  lock.lock();
  if (recorded > num_finished_) num_finished_ = recorded;
  return absl::OkStatus();
}

absl::Status Stream::WaitFor(const Event& event) {
  if (&event.stream() == this || event.known_done()) return absl::OkStatus();
  if (event.stream().device().is_added()) return event.Wait();  // No other driver knows it.
  return internal::Guarded<absl::Status>([&] { return WaitForEvent(event); });
}

absl::StatusOr<bool> Event::IsDone() const {
  if (known_done()) return true;
  GW_ASSIGN_OR_RETURN(const bool done, WaitDespiteException([&] { return Query(); }));
  if (done) done_.store(true, std::memory_order_release);
  return done;
}

absl::Status Event::Wait() const {
  if (known_done()) return absl::OkStatus();
  const internal::TraceSpan span(internal::TraceCategory::kWait, "wait for an event");
  const internal::BlockingScope blocking;
  GW_RETURN_IF_ERROR(WaitDespiteException([&] { return Block(); }));
  done_.store(true, std::memory_order_release);
  return absl::OkStatus();
}

}  // namespace gangway
