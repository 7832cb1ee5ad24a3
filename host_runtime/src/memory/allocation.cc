#include "host_runtime/internal/memory/allocation.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "host_runtime/internal/base/fork.h"
#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/memory/late_release.h"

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

void GiveBack(Allocator& allocator, void* data, size_t size, Stream* stream) {
  GuardedInBackground("Allocator::Deallocate", [&] { allocator.Deallocate(data, size, stream); });
}

}  // namespace

[[gnu::noinline]] Mirror::~Mirror() {
  if (late_allocator) GiveBack(*late_allocator, handle, host->size(), nullptr);
}

// The device work on a set of overlapping allocations, and their outsiders. Few allocations have
// one, so one mutex guards them all. It is taken before an allocation's own.
struct Allocation::Shared {
  static inline std::mutex mutex;

  static const std::shared_ptr<Shared>& Root(const std::shared_ptr<Shared>& record) {
    const std::shared_ptr<Shared>* root = &record;
    while ((*root)->merged_into) root = &(*root)->merged_into;
    return *root;
  }

  // Leaves in `outsider` the one that it replaces, if any.
  void Admit(Outsider& outsider) {
    const auto same = std::ranges::find_if(outsiders, [&](const Outsider& old) {
      return old.key == outsider.key && old.access == outsider.access;
    });
    std::swap(same != outsiders.end() ? *same : outsiders.emplace_back(), outsider);
  }

  std::shared_ptr<Shared> merged_into;
  // The latest of each stream. A write replaces no other stream's event, since it may have been
  // queued before two records were merged.
  Events writes;
  Events reads;
  std::vector<Outsider> outsiders;
};

Allocation::Allocation(Ref<Allocator> allocator, Source source, void* data, size_t size,
                       Stream* stream)
    : allocator_(std::move(allocator)),
      given_(data),
      size_(size),
      stream_(Ref<Stream>::Share(stream)),
      exposed_(source.foreign && !allocator_->info().read_only),
      foreign_(source.foreign),
      stream_ordered_(source.stream_ordered),
      on_device_(stream != nullptr) {}

// This may be a CUDA host function. So even memory that is free to go goes on another thread, and
// so does all that may be a stream's last reference, unless this thread is at work on that stream.
[[gnu::flatten]] Allocation::~Allocation() {
  if (!on_device_.load(std::memory_order_relaxed) &&
      (allocator_->info().kind == MemoryKind::kPageable || data_ == nullptr ||
       allocator_->info().device.is_added())) {
    GiveBack(*allocator_, given_, size_, nullptr);
  } else {
    ReleaseLater();
  }
}

[[gnu::noinline]] void Allocation::ReleaseLater() {
  Events uses = std::move(reads_);
  std::ranges::move(writes_, std::back_inserter(uses));
  Stream* const any_stream = stream_ || uses.empty() ? stream_.get() : &uses[0]->stream();
  Events pending;
  for (const Ref<Event>& use : uses) {
    const bool in_order = stream_ordered_ && &use->stream() == stream_.get();
    if (!in_order && !use->known_done()) pending.push_back(use);
  }
  LateRelease release = [allocator = std::move(allocator_), data = given_, size = size_,
                         stream = std::move(stream_), uses = std::move(uses),
                         shared = std::move(shared_),
                         mirror = std::move(mirror_)](const absl::Status& waited) mutable {
    // The device may still be using it, for all that anyone can tell.
    if (absl::IsAborted(waited)) return Abandon(std::pair(std::move(allocator), std::move(mirror)));
    GiveBack(*allocator, data, size, stream.get());
  };
  if (stream_ordered_ && pending.empty() && any_stream->entered()) {
    ReleaseHere(std::move(release));
  } else if (any_stream != nullptr) {
    GuardedWhenDone(*any_stream, std::move(pending), std::move(release));
  } else {
    release_elsewhere.load(std::memory_order_acquire)(std::move(release));
  }
}

// Those that conflict with `access` from `stream`.
Events Allocation::Uses(Access access, const Stream* stream) {
  Events conflicts;
  const auto add = [&](const Events& writes, const Events& reads) {
    const auto conflicts_here = [&](const Ref<Event>& event) {
      return &event->stream() != stream && !event->known_done();
    };
    std::ranges::copy_if(writes, std::back_inserter(conflicts), conflicts_here);
    if (access == Access::kWrite)
      std::ranges::copy_if(reads, std::back_inserter(conflicts), conflicts_here);
  };
  {
    const std::lock_guard lock(mutex_);
    add(writes_, reads_);
    if (!shared_) return conflicts;
  }
  const std::lock_guard lock(Shared::mutex);
  const Shared& root = *Shared::Root(shared_);
  add(root.writes, root.reads);
  return conflicts;
}

Events Allocation::UsesOff(const Stream& stream) { return Uses(Access::kWrite, &stream); }

std::vector<Allocation::Outsider> Allocation::outsiders() {
  if (const std::lock_guard lock(mutex_); !shared_) return {};
  const std::lock_guard lock(Shared::mutex);
  return Shared::Root(shared_)->outsiders;
}

[[gnu::noinline]] absl::StatusOr<Events> Allocation::Conflicts(Access access,
                                                               const Stream* stream) {
  if (!on_device_.load(std::memory_order_acquire)) return Events();
  const bool written = ordered_write_.load(std::memory_order_acquire);
  Events conflicts = Uses(access, stream);
  for (const Outsider& outsider : outsiders()) {
    if (access == Access::kRead && outsider.access == Access::kRead) continue;
    GW_ASSIGN_OR_RETURN(Ref<Event> mark, outsider.mark(stream));
    if (mark && &mark->stream() != stream && !mark->known_done())
      conflicts.push_back(std::move(mark));
  }
  // A write is after the allocation. Before any, wait for the allocation itself.
  if (!written && stream_ && stream_.get() != stream && stream_ordered_) {
    GW_ASSIGN_OR_RETURN(conflicts.emplace_back(), stream_->Record());
  }
  return conflicts;
}

void Allocation::RecordUse(Access access, Ref<Event> event) {
  Record(access, /*replaces_all=*/access == Access::kWrite, std::move(event));
}

void Allocation::RecordForeignUse(Ref<Event> event) {
  Record(Access::kWrite, /*replaces_all=*/false, std::move(event));
}

// Replaced events are dropped after the locks, since one may be its stream's last reference.
void Allocation::Record(Access access, bool replaces_all, Ref<Event> event) {
  Events replaced_reads;
  Events replaced_writes;
  std::unique_lock lock(mutex_);
  on_device_.store(true, std::memory_order_release);
  Ref<Event> to_share = shared_ ? event : nullptr;
  if (replaces_all) {
    replaced_reads.swap(reads_);
    replaced_writes.swap(writes_);
    ordered_write_ = true;
  }
  KeepLatest(access == Access::kRead ? reads_ : writes_, event);
  lock.unlock();
  if (!to_share) return;
  const std::lock_guard shared_lock(Shared::mutex);
  Shared& root = *Shared::Root(shared_);
  KeepLatest(access == Access::kRead ? root.reads : root.writes, to_share);
}

const std::shared_ptr<Allocation::Shared>& Allocation::Share() {
  const std::lock_guard lock(mutex_);
  if (!shared_) shared_ = std::make_shared<Shared>(Shared{.writes = writes_, .reads = reads_});
  on_device_.store(true, std::memory_order_release);
  return Shared::Root(shared_);
}

void Allocation::Overlap(Allocation& other) {
  if (allocator_->info().kind == MemoryKind::kPageable &&
      other.allocator_->info().kind == MemoryKind::kPageable) {
    return;
  }
  Shared emptied;  // dropped after the lock
  const std::lock_guard lock(Shared::mutex);
  Shared& from = *Share();
  const std::shared_ptr<Shared>& to = other.Share();
  if (&from == to.get()) return;
  std::swap(from, emptied);
  from.merged_into = to;
  for (Ref<Event>& event : emptied.writes) KeepLatest(to->writes, event);
  for (Ref<Event>& event : emptied.reads) KeepLatest(to->reads, event);
  for (Outsider& outsider : emptied.outsiders) to->Admit(outsider);
}

void Allocation::AddOutsider(Outsider outsider) {
  const std::lock_guard lock(Shared::mutex);
  Share()->Admit(outsider);
}

void Allocation::RemoveOutsider(const void* key) {
  Outsider removed{};  // dropped after the lock
  const std::lock_guard lock(Shared::mutex);
  std::vector<Outsider>& outsiders = Share()->outsiders;
  const auto found = std::ranges::find(outsiders, key, &Outsider::key);
  if (found == outsiders.end()) return;
  removed = std::move(*found);
  outsiders.erase(found);
}

}  // namespace gangway::internal
