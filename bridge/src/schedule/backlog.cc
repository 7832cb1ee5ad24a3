#include "backlog.h"

#include <chrono>

#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

constexpr std::chrono::milliseconds kBacklogTick(20);
// A second. Ticks are counted, not time, so a process that was stopped does not give up on waking.
constexpr int kIdleTicksBeforeWriteOff = 50;
// Half a minute in which no job has finished.
constexpr int kStalledTicksBeforeGivingUp = 1500;

}  // namespace

Backlog::Ticket Backlog::Add() {
  const std::lock_guard lock(mutex_);
  ++count_;
  return ticket_;
}

void Backlog::Remove(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  ++num_finished_;
  stuck_ = false;
  if (ticket != ticket_) return;
  const bool had_room = HasRoom();
  --count_;
  if (!had_room && HasRoom()) room_.notify_all();
}

void Backlog::Hold(absl::Span<const Input> inputs) {
  if (inputs.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const Input& input : inputs) {
    Held& held = held_[input.key];
    if (held.jobs++ != 0) continue;
    held.is_result = input.bytes == 0;
    Resize(held, input.bytes);
  }
}

void Backlog::Release(absl::Span<const Input> inputs) {
  if (inputs.empty()) return;
  const std::lock_guard lock(mutex_);
  const bool had_room = HasRoom();
  for (const Input& input : inputs) {
    const auto held = held_.find(input.key);
    if (--held->second.jobs != 0) continue;
    Resize(held->second, 0);
    held_.erase(held);
  }
  if (!had_room && HasRoom()) room_.notify_all();
}

void Backlog::NoteResult(Input result) {
  const std::lock_guard lock(mutex_);
  if (const auto held = held_.find(result.key); held != held_.end())
    Resize(held->second, result.bytes);
}

bool Backlog::Within(size_t limit, size_t byte_limit) const {
  return count_ <= limit && (bytes_ <= byte_limit || count_ <= 1);
}

bool Backlog::HasRoom() const { return Within(limit_ - limit_ / 8, byte_limit_ - byte_limit_ / 8); }

// Inputs alone never flood it: running fewer ops at once would not free them any sooner.
void Backlog::Resize(Held& held, size_t bytes) {
  bytes_ += bytes - held.bytes;
  if (held.is_result) result_bytes_ += bytes - held.bytes;
  held.bytes = bytes;
  const size_t share = bytes_ > byte_limit_ ? byte_limit_ / 8 : byte_limit_ / 2;
  flooded_.store(result_bytes_ > share, std::memory_order_relaxed);
}

void Backlog::WaitForRoom(Tracer* tracer) {
  std::unique_lock lock(mutex_);
  if (Within(limit_, byte_limit_) || IsLibraryThread()) return;
  if (stuck_ && num_active_ == 0) return WriteOff();
  lock.unlock();
  const TraceSpan span(tracer, TraceCategory::kWait, "back-pressure");
  for (int idle_ticks = 0;;) {
    {
      std::unique_lock waiting(mutex_);
      const uint64_t finished = num_finished_;
      if (room_.wait_for(waiting, kBacklogTick, [&] { return HasRoom(); })) return;
      idle_ticks = num_active_ == 0 && num_finished_ == finished ? idle_ticks + 1 : 0;
      if (idle_ticks == kIdleTicksBeforeWriteOff) return WriteOff();
    }
    if (Interrupted()) return;
  }
}

bool Backlog::Drain() {
  if (IsLibraryThread()) return false;
  for (int idle_ticks = 0, stalled_ticks = 0;
       idle_ticks < kIdleTicksBeforeWriteOff && stalled_ticks < kStalledTicksBeforeGivingUp;) {
    {
      std::unique_lock lock(mutex_);
      const uint64_t finished = num_finished_;
      if (room_.wait_for(lock, kBacklogTick, [&] { return count_ == 0 && num_active_ == 0; }))
        return true;
      stalled_ticks = num_finished_ == finished ? stalled_ticks + 1 : 0;
      idle_ticks = stalled_ticks != 0 && num_active_ == 0 ? idle_ticks + 1 : 0;
    }
    if (Interrupted()) return false;
  }
  return true;
}

bool Backlog::Interrupted() const {
  return interrupted_ && Guarded<absl::StatusOr<bool>>(interrupted_).value_or(true);
}

void Backlog::WriteOff() {
  count_ = 0;
  ++ticket_;
  stuck_ = true;
  room_.notify_all();
}

}  // namespace gangway::internal
