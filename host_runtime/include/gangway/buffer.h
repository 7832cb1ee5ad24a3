// A refcounted run of bytes on one device, which tensors are views of.
#ifndef GANGWAY_BUFFER_H_
#define GANGWAY_BUFFER_H_

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"
#include "gangway/allocator.h"

namespace gangway {

namespace internal {
class Allocation;
class BufferState;
}  // namespace internal

class Buffer : public RefCounted {
 public:
  // Uninitialised memory. GPU memory needs the `stream` that will first use it. A buffer of no
  // bytes does not call the allocator, unless that is a one-shot allocator.
  static absl::StatusOr<Ref<Buffer>> Allocate(size_t size,
                                              Ref<Allocator> allocator = HostAllocator(),
                                              Stream* stream = nullptr);

  // Adopts `size` bytes at `data` without copying. `owner` is dropped once: at once on failure,
  // else after the last reference is gone and all device work that uses the buffer has finished.
  // Adopt each block once, and make its tensors from that one buffer, so that ops on them are
  // ordered. For GPU memory, use Gpu::Adopt, which asks the driver where the bytes are. On an added
  // kind of device, `data` is the handle.
  template <typename Owner>
  static absl::StatusOr<Ref<Buffer>> Adopt(void* data, size_t size, Owner owner,
                                           const MemoryInfo& info = {}) {
    return Allocate(size, MakeRef<OneShotAllocator<Owner>>(data, size, std::move(owner), info));
  }

  // An op that writes the buffer may move it to new memory, so do not keep this across one.
  // On an added kind of device, do not touch what it points to.
  const void* data() const;
  // What its allocator gave, which on an added kind of device is what that knows it by. It is
  // valid for a tensor that a kernel has been given, and inside Stream::Submit. Null if empty.
  void* handle() const;
  size_t size() const;
  Device device() const { return device_; }
  MemoryKind memory_kind() const;
  bool read_only() const { return read_only_; }

  // Notes device work that was queued outside Stream::Submit, such as the work that produces
  // adopted memory. A write must come after all that was noted before it.
  void RecordUse(Access access, Ref<Event> event) const;

  // For the library's own use.
  const Ref<internal::Allocation>& allocation() const { return allocation_; }
  internal::BufferState& state() const;

 private:
  friend class internal::BufferState;

  Buffer(Ref<internal::Allocation> allocation, bool read_only);
  ~Buffer() override;

  Ref<internal::Allocation> allocation_;
  const Device device_;
  const bool read_only_;
};

}  // namespace gangway

#endif  // GANGWAY_BUFFER_H_
