// What the library keeps with each Buffer.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_BUFFER_STATE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_BUFFER_STATE_H_

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "allocation.h"
#include "gangway/any_tensor.h"
#include "gangway/buffer.h"
#include "host_runtime/internal/base/spin_lock.h"
#include "write_counters.h"

namespace gangway::internal {

class HandleState;

// Lets a write to a buffer find the handles whose cached conversions it makes stale. An intrusive
// list that owns nothing. A handle removes itself when it drops its conversions.
class ConversionHolders {
 public:
  void Add(HandleState& holder);
  void Remove(HandleState& holder);
  // Has every holder drop its conversions.
  void DropAll();
  // How many times they have had to.
  uint32_t generation() const { return generation_.load(std::memory_order_acquire); }

  // Says that a holder has one which would miss a write, or stand in its way.
  void NoteFragile() { fragile_.store(true, std::memory_order_release); }
  void NoteWrite() {
    if (fragile_.load(std::memory_order_acquire)) DropAll();
  }

 private:
  std::atomic<bool> fragile_{false};
  SpinLock mutex_;
  std::atomic<uint32_t> generation_{0};
  HandleState* first_ = nullptr;
};

// Every Buffer is one of these.
class BufferState final : public Buffer {
 public:
  BufferState(Ref<Allocation> allocation, bool read_only)
      : Buffer(std::move(allocation), read_only) {}
  ~BufferState() override;

  // A read-only buffer of the same bytes, which stay as they are while it lives.
  static Ref<Buffer> Frozen(Ref<Allocation> allocation);
  // A buffer of an added device whose mirror is `host`, which nothing else is to use.
  static Ref<Buffer> Mirroring(Ref<Buffer> host, Device device, Mirror::Side stale);

  // Whether someone outside Gangway may write its bytes. Those of a frozen buffer are taken to stay
  // as they are, whoever could reach them.
  bool writable_outside() const { return allocation_->exposed() && !freeze_.allocation(); }

  // Gives every tensor of this buffer other memory. The caller has sole access to the buffer.
  void MoveTo(Ref<Allocation> allocation);
  // Runs `callback` first thing in the destructor. The caller serialises calls.
  void OnDestroy(absl::AnyInvocable<void() &&> callback);

  OrderSlot order;
  ConversionHolders conversion_holders;
  WriteCounters write_counters;

 private:
  Freeze freeze_;
  std::vector<absl::AnyInvocable<void() &&>> on_destroy_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_BUFFER_STATE_H_
