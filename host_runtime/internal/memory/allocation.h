// One block of memory and the device work that touches it. This is what keeps bytes alive: a
// Buffer names one, and so does every reference lent to a legacy runtime.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_ALLOCATION_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_ALLOCATION_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "gangway/allocator.h"
#include "gangway/stream.h"
#include "host_runtime/internal/base/status.h"
#include "mirror.h"

namespace gangway::internal {

class Allocation final : public RefCounted {
 public:
  // What the allocator says of itself. It is asked once, while an exception can still be an error.
  struct Source {
    bool foreign;
    bool stream_ordered;
  };

  Allocation(Ref<Allocator> allocator, Source source, void* data, size_t size, Stream* stream);
  // Gives the memory back, on another thread if that may call a driver.
  ~Allocation() override;

  // For memory of an added device, before anyone else has it. `mirror` may be null.
  void SetAddress(void* address, std::unique_ptr<Mirror> mirror) {
    data_ = address;
    mirror_ = std::move(mirror);
  }

  void* data() const { return data_; }
  void* handle() const { return mirror_ ? mirror_->handle.load() : given_; }
  Mirror* mirror() const { return mirror_.get(); }
  // Whether the host has been given memory that it shares with an added device as a tensor of its
  // own.
  bool aliased_on_host() const { return aliased_on_host_; }
  void set_aliased_on_host() { aliased_on_host_ = true; }
  size_t size() const { return size_; }
  const Allocator& allocator() const { return *allocator_; }

  // Whether it belongs to an outside allocator that reuses it only in the order of `stream`.
  bool kept_in_order_of(const Stream& stream) const {
    return foreign_ && stream_ordered_ && stream_.get() == &stream;
  }

  // False if no device has ever been given work on it, so that nothing conflicts.
  bool on_device() const { return on_device_.load(std::memory_order_acquire); }
  // The work that `access` from `stream`, or from the host if that is null, must come after.
  absl::StatusOr<Events> Conflicts(Access access, const Stream* stream);
  void RecordUse(Access access, Ref<Event> event);
  // Notes work that may have written, and that was not ordered after the uses noted so far.
  void RecordForeignUse(Ref<Event> event);

  // From now on, device work on either of two allocations of the same bytes conflicts with the
  // other's, and with that of all that the other overlaps.
  void Overlap(Allocation& other);

  // Someone outside Gangway who may queue device work on these bytes at any time.
  struct Outsider {
    const void* key;  // a later one replaces an earlier one with the same key and access
    Access access;
    // An event after the work that it has queued so far, or null if `consumer` is after that now.
    std::function<absl::StatusOr<Ref<Event>>(const Stream* consumer)> mark;
    // The opposite: has the work that it queues from now on wait for what is on `stream`.
    std::function<absl::Status(Stream& stream)> follow;
  };
  void AddOutsider(Outsider outsider);
  void RemoveOutsider(const void* key);
  std::vector<Outsider> outsiders();
  // The work that has been noted on these bytes, and is not known to be done or to be on `stream`.
  Events UsesOff(const Stream& stream);

  // Whether an immutable value, such as a TensorFlow tensor, is made of these bytes.
  bool frozen() const { return freezes_.load(std::memory_order_acquire) != 0; }

  // Whether someone outside Gangway can write these bytes, or expects to see writes to them. A
  // buffer stays in such memory, and copies of it are not cached.
  bool exposed() const {
    return exposed_.load(std::memory_order_acquire) ||
           exports_.load(std::memory_order_acquire) != 0;
  }
  void set_exposed(bool exposed) { exposed_.store(exposed, std::memory_order_release); }
  // It is also exposed from one of these until the other.
  void BeginExport() { exports_.fetch_add(1, std::memory_order_acq_rel); }
  void EndExport() { exports_.fetch_sub(1, std::memory_order_acq_rel); }

  // Whether a legacy runtime's user has been lent it, and may have used it on any stream.
  bool borrowed() const { return borrowed_.load(std::memory_order_acquire); }
  void MarkBorrowed() { borrowed_.store(true, std::memory_order_release); }

 private:
  friend class Freeze;
  struct Shared;

  void ReleaseLater();
  Events Uses(Access access, const Stream* stream);
  void Record(Access access, bool replaces_all, Ref<Event> event);
  // Makes the record if there is none. Needs Shared::mutex.
  const std::shared_ptr<Shared>& Share();

  Ref<Allocator> allocator_;
  void* const given_;  // by the allocator
  void* data_ = given_;
  const size_t size_;
  std::unique_ptr<Mirror> mirror_;
  Ref<Stream> stream_;  // the one given to the allocator
  std::atomic<uint32_t> freezes_{0};
  std::atomic<uint32_t> exports_{0};
  std::atomic<bool> exposed_;
  std::atomic<bool> borrowed_{false};
  std::atomic<bool> aliased_on_host_{false};
  const bool foreign_;
  const bool stream_ordered_;

  std::atomic<bool> on_device_;  // whether there is anything below to look at
  std::mutex mutex_;
  // The latest of each stream, back to the last write that came after everything else.
  Events writes_;
  Events reads_;
  std::atomic<bool> ordered_write_{false};  // whether there has been one
  std::shared_ptr<Shared> shared_;          // set once, for outsiders and overlaps
};

// A reference to an allocation whose bytes must not change while it exists.
class Freeze {
 public:
  Freeze() = default;
  explicit Freeze(Ref<Allocation> allocation) : allocation_(std::move(allocation)) {
    allocation_->freezes_.fetch_add(1, std::memory_order_relaxed);
  }
  Freeze(Freeze&&) noexcept = default;
  Freeze& operator=(Freeze other) noexcept {
    std::swap(allocation_, other.allocation_);
    return *this;
  }
  ~Freeze() {
    if (allocation_) allocation_->freezes_.fetch_sub(1, std::memory_order_release);
  }

  const Ref<Allocation>& allocation() const { return allocation_; }

 private:
  Ref<Allocation> allocation_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_ALLOCATION_H_
