// The device "npu", which does its queued work as late as it may, so that a missing wait shows.
#ifndef GANGWAY_TESTS_BRIDGE_CORE_FAKE_DEVICE_H_
#define GANGWAY_TESTS_BRIDGE_CORE_FAKE_DEVICE_H_

#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "host_runtime/internal/base/status.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

class FakeDevice {
 public:
  struct Traits {
    bool shared;
    bool queued;
  };

  explicit FakeDevice(Traits traits) : traits(traits) {}

  DeviceKind Kind() {
    DeviceKind kind = {.name = "npu", .count = 2};
    kind.allocate = [this](int, size_t size) -> absl::StatusOr<void*> {
      const std::scoped_lock lock(mutex_);
      GW_RETURN_IF_ERROR(MayFail());
      if (blocks_.size() >= most_blocks) return nullptr;
      // A handle is no address.
      void* handle = reinterpret_cast<void*>(++num_handles_);
      blocks_.emplace(handle, *Buffer::Allocate(size));
      return handle;
    };
    kind.free = [this](int, void* handle) {
      const std::scoped_lock lock(mutex_);
      misuses += 1 - static_cast<int>(blocks_.erase(handle));
    };
    kind.copy_in = [this](int, void* handle, size_t offset, const void* from, size_t size) {
      return Copy(bytes_in, size, [&] { std::memcpy(At(handle, offset), from, size); });
    };
    kind.copy_out = [this](int, void* handle, size_t offset, void* to, size_t size) {
      return Copy(bytes_out, size, [&] { std::memcpy(to, At(handle, offset), size); });
    };
    if (traits.shared) kind.host_address = [this](int, void* handle) { return At(handle, 0); };
    if (traits.queued) kind.queue = Queue();
    return kind;
  }

  // A kernel for a compact float32 `a + b + error`, into the first argument or into new memory.
  Kernel Add(float error = 0) {
    return [this, error](KernelCall& call) -> absl::StatusOr<Values> {
      const bool in_place = call.Writes(call.args()[0]);
      GW_ASSIGN_OR_RETURN(const DenseTensor a, call.Dense(call.args()[0]));
      GW_ASSIGN_OR_RETURN(const DenseTensor b, call.Dense(call.args()[1]));
      if (!a.layout().is_compact() || !b.layout().is_compact()) return Decline("it is strided");
      GW_ASSIGN_OR_RETURN(const DenseTensor sum,
                          in_place ? a : call.Output(0, a.dtype(), a.shape()));
      // It keeps no tensor alive: that is for Gangway to do.
      Enqueue([=, this, a = Place(a), b = Place(b), to = Place(sum), count = a.num_elements()] {
        for (int64_t i = 0; i < count; ++i) Element(to, i) = Element(a, i) + Element(b, i) + error;
      });
      return Values{in_place ? call.args()[0] : TensorHandle(DenseDeviceTensor::From(sum))};
    };
  }

  size_t queued() {
    const std::scoped_lock lock(mutex_);
    return work_.size();
  }
  size_t live() {
    const std::scoped_lock lock(mutex_);
    return blocks_.size() + live_events_;
  }

  const Traits traits;
  std::atomic<size_t> most_blocks = SIZE_MAX;
  std::atomic<int> calls_until_failure = -1;  // of those that can fail
  std::atomic<size_t> bytes_in = 0;
  std::atomic<size_t> bytes_out = 0;
  std::atomic<int> misuses = 0;  // of memory that it does not have

 private:
  struct Place {
    explicit Place(const DenseTensor& tensor)
        : handle(tensor.buffer()->handle()), offset(tensor.byte_offset()) {}

    void* handle;
    size_t offset;
  };
  struct Marker {
    size_t position;
    int polls = 0;
  };

  DeviceKind::Queue Queue() {
    DeviceKind::Queue queue;
    queue.record = [this](int) -> absl::StatusOr<void*> {
      const std::scoped_lock lock(mutex_);
      GW_RETURN_IF_ERROR(MayFail());
      ++live_events_;
      return new Marker{num_done_ + work_.size()};
    };
    queue.is_done = [this](void* event) {
      const std::scoped_lock lock(mutex_);
      auto& marker = *static_cast<Marker*>(event);
      if (++marker.polls > 8) RunUntil(marker.position);
      return marker.position <= num_done_;
    };
    queue.wait = [this](void* event) { return Wait(static_cast<Marker*>(event)->position); };
    queue.finish = [this](int) { return Wait(SIZE_MAX); };
    queue.release = [this](void* event) {
      const std::scoped_lock lock(mutex_);
      --live_events_;
      delete static_cast<Marker*>(event);
    };
    return queue;
  }

  absl::Status MayFail() {
    return calls_until_failure-- == 0 ? absl::InternalError("as planned") : absl::OkStatus();
  }
  absl::Status Copy(std::atomic<size_t>& total, size_t size, absl::FunctionRef<void()> copy) {
    const std::scoped_lock lock(mutex_);
    GW_RETURN_IF_ERROR(MayFail());
    total += size;
    copy();
    return absl::OkStatus();
  }
  absl::Status Wait(size_t position) {
    const std::scoped_lock lock(mutex_);
    GW_RETURN_IF_ERROR(MayFail());
    RunUntil(position);
    return absl::OkStatus();
  }
  void Enqueue(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    work_.push_back(std::move(work));
    if (!traits.queued) RunUntil(SIZE_MAX);
  }
  void RunUntil(size_t position) {
    for (; num_done_ < position && !work_.empty(); ++num_done_, work_.pop_front()) work_.front()();
  }
  void* At(void* handle, size_t offset) {
    const std::scoped_lock lock(mutex_);
    return const_cast<char*>(static_cast<const char*>(blocks_.at(handle)->data())) + offset;
  }
  float& Element(Place place, int64_t index) {
    if (blocks_.contains(place.handle))
      return static_cast<float*>(At(place.handle, place.offset))[index];
    ++misuses;
    return nowhere_;
  }

  std::recursive_mutex mutex_;
  std::map<void*, Ref<Buffer>> blocks_;
  uintptr_t num_handles_ = 0;
  std::deque<std::function<void()>> work_;
  size_t num_done_ = 0;
  size_t live_events_ = 0;
  float nowhere_ = 0;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_CORE_FAKE_DEVICE_H_
