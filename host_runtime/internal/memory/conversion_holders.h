// Lets a write to a buffer find the handles whose cached conversions it makes stale.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_CONVERSION_HOLDERS_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_CONVERSION_HOLDERS_H_

#include <atomic>
#include <cstdint>

#include "host_runtime/internal/base/spin_lock.h"

namespace gangway::internal {

class HandleState;

// An intrusive list that owns nothing. A handle removes itself when it drops its conversions.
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

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_CONVERSION_HOLDERS_H_
