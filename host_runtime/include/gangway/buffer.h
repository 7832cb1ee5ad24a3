// A refcounted run of bytes on one device, which tensors are views of.
#ifndef GANGWAY_BUFFER_H_
#define GANGWAY_BUFFER_H_

#include <cstddef>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "gangway/allocator.h"
#include "gangway/internal/allocation.h"
#include "gangway/internal/form_holders.h"
#include "gangway/internal/ordering.h"
#include "gangway/internal/trusted.h"
#include "gangway/internal/write_counters.h"

namespace gangway {

class Buffer final : public RefCounted {
 public:
  // Uninitialised memory. GPU memory needs the `stream` that will first use it. A buffer of no
  // bytes does not call the allocator, unless that is a one-shot allocator.
  static absl::StatusOr<Ref<Buffer>> Allocate(size_t size,
                                              Ref<Allocator> allocator = HostAllocator(),
                                              Stream* stream = nullptr);

  // Adopts `size` bytes at `data` without copying. `owner` is dropped once: at once on failure,
  // else after the last reference is gone and all device work that uses the buffer has finished.
  // Adopt each block once, and make its tensors from that one buffer, so that ops on them are
  // ordered. For GPU memory, use Gpu::Adopt, which asks the driver where the bytes are.
  template <typename Owner>
  static absl::StatusOr<Ref<Buffer>> Adopt(void* data, size_t size, Owner owner,
                                           const MemoryInfo& info = {}) {
    return Allocate(size, MakeRef<OneShotAllocator<Owner>>(data, size, std::move(owner), info));
  }

  ~Buffer() override;

  // An op that writes the buffer may move it to new memory, so do not keep this across one.
  const void* data() const { return allocation_->data(); }
  size_t size() const { return allocation_->size(); }
  Device device() const { return device_; }
  MemoryKind memory_kind() const { return allocation_->allocator().info().kind; }
  bool read_only() const { return read_only_; }

  // Notes device work that was queued outside Stream::Submit, such as the work that produces
  // adopted memory. A write must come after all that was noted before it.
  void RecordUse(Access access, Ref<Event> event) const;

  // ---- The rest is for the library's own use. ----

  // A read-only buffer of the same bytes, which stay as they are while it lives.
  static Ref<Buffer> Frozen(Ref<internal::Allocation> allocation);

  // Whether someone outside Gangway may write its bytes. Those of a frozen buffer are taken to stay
  // as they are, whoever could reach them.
  bool writable_outside() const { return allocation_->exposed() && !freeze_.allocation(); }

  const Ref<internal::Allocation>& allocation() const { return allocation_; }
  internal::StorageSlot& storage() const { return storage_; }

  // The handles that cache other forms of this buffer's tensors.
  internal::FormHolders& form_holders() const { return form_holders_; }
  internal::WriteCounters& write_counters() const { return write_counters_; }

  // Gives every tensor of this buffer other memory. The caller has sole access to the buffer.
  void MoveTo(Ref<internal::Allocation> allocation);
  // Runs `callback` first thing in the destructor. The caller serialises calls.
  void OnDestroy(internal::Trusted key, absl::AnyInvocable<void() &&> callback);

  Buffer(Ref<internal::Allocation> allocation, bool read_only);

 private:
  Ref<internal::Allocation> allocation_;
  internal::Freeze freeze_;
  const Device device_;
  const bool read_only_;
  mutable internal::FormHolders form_holders_;
  mutable internal::WriteCounters write_counters_;
  mutable internal::StorageSlot storage_;
  std::vector<absl::AnyInvocable<void() &&>> on_destroy_;
};

}  // namespace gangway

#endif  // GANGWAY_BUFFER_H_
