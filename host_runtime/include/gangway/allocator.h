// Sources of memory for buffers, including memory that someone else owns.
#ifndef GANGWAY_ALLOCATOR_H_
#define GANGWAY_ALLOCATOR_H_

#include <atomic>
#include <cstddef>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/status/statusor.h"
#include "gangway/device.h"
#include "gangway/ref.h"
#include "gangway/stream.h"

namespace gangway {

// What is true of all the memory from one allocator.
struct MemoryInfo {
  Device device;
  MemoryKind kind = MemoryKind::kPageable;
  // Nothing writes it, through Gangway or otherwise.
  bool read_only = false;
};

// Implementations are thread-safe. An exception fails the allocation, or from Deallocate is printed
// to stderr.
class Allocator : public RefCounted {
 public:
  // What new memory must be aligned to, so that every legacy runtime can share it.
  static constexpr size_t kAlignment = 64;

  const MemoryInfo& info() const { return info_; }

  // `stream` is where the memory will first be used. It is null for host memory. On an added kind
  // of device the result is a handle: see DeviceKind.
  virtual absl::StatusOr<void*> Allocate(size_t size, Stream* stream) = 0;
  // Gets the arguments and the result of one Allocate, after all device work on the memory has
  // finished. Called with no lock held, and never from a CUDA host function.
  virtual void Deallocate(void* data, size_t size, Stream* stream) = 0;

  // If true, Allocate and Deallocate take effect in the order of `stream`. Other streams then wait
  // for the allocation, and Deallocate does not wait for work on `stream` itself.
  virtual bool stream_ordered() const { return false; }
  // If true, the memory has an owner outside Gangway, who may read or write it at any time.
  virtual bool foreign() const { return false; }
  // Where the host finds what Allocate gave, if that is managed memory of an added kind of device.
  virtual void* HostAddress(void* handle) const { return handle; }

 protected:
  explicit Allocator(const MemoryInfo& info) : info_(info) {}

 private:
  const MemoryInfo info_;
};

// Aligned pageable memory from the C library.
Ref<Allocator> HostAllocator();

// Turns foreign memory into an ordinary buffer: it hands out its one pointer exactly once. `owner`
// is anything movable that keeps the memory alive. It is destroyed once: when the buffer is done
// with, or with the allocator if no buffer was made. Buffer::Adopt is the short way to use it.
template <typename Owner>
class OneShotAllocator : public Allocator {
  static_assert(std::is_nothrow_destructible_v<Owner>, "an owner's destructor must not throw");

 public:
  OneShotAllocator(void* data, size_t size, Owner owner, const MemoryInfo& info = {})
      : Allocator(info), data_(data), size_(size), owner_(std::move(owner)) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    if (size > size_) {
      return absl::InvalidArgumentError("a one-shot allocator holds " + std::to_string(size_) +
                                        " bytes, not the " + std::to_string(size) + " asked for");
    }
    if (used_.exchange(true, std::memory_order_relaxed)) {
      return absl::FailedPreconditionError(
          "a one-shot allocator has already given out its memory. Share the first buffer instead.");
    }
    return data_;
  }

  void Deallocate(void* /*data*/, size_t /*size*/, Stream* /*stream*/) noexcept override {
    owner_.reset();
  }

  bool foreign() const override { return true; }

 private:
  void* const data_;
  const size_t size_;
  std::optional<Owner> owner_;
  std::atomic<bool> used_{false};
};

}  // namespace gangway

#endif  // GANGWAY_ALLOCATOR_H_
