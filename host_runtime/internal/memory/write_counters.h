// The counts of writes that frameworks keep for their users' tensors in one buffer, such as
// PyTorch's versions. A write that the framework does not make itself has to be added to them.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_WRITE_COUNTERS_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_WRITE_COUNTERS_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "host_runtime/internal/base/spin_lock.h"

namespace gangway::internal {

// Thread-safe.
class WriteCounters {
 public:
  using Reference = std::unique_ptr<void, void (*)(void*)>;
  // As gw_plugin::count_writes.
  using Count = int (*)(void* counter, int writes);

  WriteCounters();
  ~WriteCounters();

  // For a tensor that lies between two offsets in the buffer.
  void Add(Reference counter, Count count, size_t begin, size_t end);
  // Counts a write between two offsets, in every counter but `except`.
  void NoteWrite(size_t begin = 0, size_t end = SIZE_MAX, const void* except = nullptr);
  bool empty() const { return !used_.load(std::memory_order_acquire); }

 private:
  struct State;

  SpinLock mutex_;
  std::atomic<bool> used_{false};
  std::unique_ptr<State> state_;  // made when first needed
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_WRITE_COUNTERS_H_
