#include "gangway/internal/allocation.h"

#include <algorithm>

#include "gangway/internal/status.h"

namespace gangway::internal {
namespace {

// Adds `event` to `events`, and leaves in it whichever event is no longer needed.
void KeepLatest(Events& events, Ref<Event>& event) {
  const auto same_stream = [&](const Ref<Event>& old) {
    return &old->stream() == &event->stream();
  };
  auto slot = std::ranges::find_if(events, same_stream);
  if (slot != events.end() && (*slot)->position() > event->position()) return;
  if (slot == events.end())
    slot = std::ranges::find_if(events, [](const Ref<Event>& old) { return old->known_done(); });
  std::swap(slot != events.end() ? *slot : events.emplace_back(), event);
}

}  // namespace

Allocation::Allocation(Ref<Allocator> allocator, void* data, size_t size, Stream* stream)
    : allocator_(std::move(allocator)),
      data_(data),
      size_(size),
      stream_(Ref<Stream>::Share(stream)),
      exposed_(allocator_->foreign() && !allocator_->info().read_only),
      on_device_(stream != nullptr) {}

Allocation::~Allocation() {
  if (!on_device_.load(std::memory_order_relaxed)) {
    allocator_->Deallocate(data_, size_, nullptr);
    return;
  }
  Events pending = std::move(reads_);
  pending.insert(pending.end(), writes_.begin(), writes_.end());
  const Ref<Stream> any_stream = stream_ ? stream_ : Ref<Stream>::Share(&pending[0]->stream());
  if (allocator_->stream_ordered()) {
    const auto in_order = [&](const Ref<Event>& event) {
      return &event->stream() == stream_.get();
    };
    pending.erase(std::remove_if(pending.begin(), pending.end(), in_order), pending.end());
  }
  // This may be a CUDA host function, so even memory that is free to go goes on another thread.
  any_stream->WhenDone(
      std::move(pending),
      [allocator = std::move(allocator_), data = data_, size = size_, stream = std::move(stream_)](
          const absl::Status&) { allocator->Deallocate(data, size, stream.get()); });
}

absl::StatusOr<Events> Allocation::Conflicts(Access access, const Stream* stream) {
  Events conflicts;
  if (!on_device_.load(std::memory_order_acquire)) return conflicts;
  const auto add = [&](const Ref<Event>& event) {
    if (&event->stream() != stream && !event->known_done()) conflicts.push_back(event);
  };
  bool written = false;
  {
    const std::lock_guard lock(mutex_);
    written = ordered_write_;
    std::ranges::for_each(writes_, add);
    if (access == Access::kWrite) std::ranges::for_each(reads_, add);
  }
  // A write is after the allocation. Before any, wait for the allocation itself.
  if (!written && stream_ && stream_.get() != stream && allocator_->stream_ordered()) {
    GW_ASSIGN_OR_RETURN(conflicts.emplace_back(), stream_->Record());
  }
  return conflicts;
}

// Replaced events are dropped after the lock, since one may be its stream's last reference.
void Allocation::RecordUse(Access access, Ref<Event> event) {
  Events replaced_reads;
  Events replaced_writes;
  const std::lock_guard lock(mutex_);
  on_device_.store(true, std::memory_order_release);
  if (access == Access::kRead) return KeepLatest(reads_, event);
  replaced_reads.swap(reads_);
  replaced_writes.swap(writes_);
  writes_.push_back(std::move(event));
  ordered_write_ = true;
}

void Allocation::RecordForeignUse(Ref<Event> event) {
  const std::lock_guard lock(mutex_);
  on_device_.store(true, std::memory_order_release);
  KeepLatest(writes_, event);
}

}  // namespace gangway::internal
