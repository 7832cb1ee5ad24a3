// Device work in the abstract: a stream runs it in order, and an event marks a point in a stream.
#ifndef GANGWAY_STREAM_H_
#define GANGWAY_STREAM_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gangway/device.h"
#include "gangway/ref.h"

namespace gangway {

class Buffer;
class Event;

using Events = absl::InlinedVector<Ref<Event>, 2>;

enum class Access : uint8_t { kRead, kWrite };

struct BufferUse {
  bool operator==(const BufferUse&) const = default;

  const Buffer* buffer;
  Access access;
};

// If an implementation throws, the work that was being queued fails. An exception from a wait, or
// from WhenDone, is printed to stderr, and Gangway waits again, since memory depends on it.
class Stream : public RefCounted {
 public:
  Device device() const { return device_; }
  // The CUstream, or what DeviceKind::Queue::stream gives.
  virtual void* native() const = 0;

  // Queues work that touches `uses`, which is the way to keep them safe. Makes this stream wait for
  // the work on other streams that conflicts, calls `enqueue` with the stream's context current,
  // and records the new work in each buffer. The host does not wait. Returns the work's event.
  absl::StatusOr<Ref<Event>> Submit(absl::Span<const BufferUse> uses,
                                    absl::FunctionRef<absl::Status()> enqueue);

  // Calls `function` with the stream's context current, so that the calls on the stream that it
  // makes need not each arrange that. It must leave that context current. Like every call that
  // queues work, this fails while the stream is being captured into a graph.
  absl::Status Run(absl::FunctionRef<absl::Status()> function);
  // Whether this thread is inside Run or Submit of this stream, and of no other since.
  bool entered() const;

  // An event that completes when all that is queued so far has.
  absl::StatusOr<Ref<Event>> Record();
  // Makes later work on this stream wait for `event`. Does nothing for the stream's own.
  absl::Status WaitFor(const Event& event);
  // Blocks until all that is queued so far has finished, or the device has failed for good.
  virtual absl::Status Synchronize() = 0;

  // Calls `callback` once all `events` have completed or failed, on a thread that may block and
  // call the driver. Does neither itself.
  virtual void WhenDone(Events events, absl::AnyInvocable<void(absl::Status) &&> callback) = 0;

 protected:
  explicit Stream(Device device) : device_(device) {}

  // For Synchronize. If `wait` succeeds, the events recorded before it are known to be done.
  absl::Status Finish(absl::FunctionRef<absl::Status()> wait);

  virtual absl::StatusOr<Ref<Event>> RecordEvent() = 0;
  virtual absl::Status WaitForEvent(const Event& event) = 0;
  virtual absl::Status RunInContext(absl::FunctionRef<absl::Status()> function) = 0;
  // Submit calls it first for each buffer of an added kind of device.
  virtual absl::Status Prepare(const BufferUse& /*use*/) { return absl::OkStatus(); }

 private:
  friend class Event;

  const Device device_;
  std::mutex record_mutex_;
  uint64_t num_events_ = 0;
  std::atomic<uint64_t> num_finished_{0};
};

class Event : public RefCounted {
 public:
  Stream& stream() const { return *stream_; }
  // The CUevent.
  virtual void* native() const = 0;

  // An error from either means that the device has failed, and will touch no memory again. The
  // exception is kAborted, which means that there is no telling.
  absl::StatusOr<bool> IsDone() const;
  absl::Status Wait() const;

  // Whether IsDone, Wait or its stream's Synchronize has seen it complete. Never calls the driver.
  bool known_done() const {
    return done_.load(std::memory_order_acquire) ||
           position_ <= stream_->num_finished_.load(std::memory_order_acquire);
  }
  // Of two events on one stream, the later has the higher position.
  uint64_t position() const { return position_; }

 protected:
  explicit Event(Ref<Stream> stream) : stream_(std::move(stream)) {}

  void MarkDone() { done_.store(true, std::memory_order_release); }

  virtual absl::StatusOr<bool> Query() const = 0;
  virtual absl::Status Block() const = 0;

 private:
  friend class Stream;

  const Ref<Stream> stream_;
  uint64_t position_ = 0;
  mutable std::atomic<bool> done_{false};
};

}  // namespace gangway

#endif  // GANGWAY_STREAM_H_
