// Happens-before: vector clocks, and the operations that they order.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_OPERATION_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_OPERATION_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gangway::simulator {

inline constexpr int kDeviceCount = 2;

// A set of operations: for each stream's slot, how many of its first operations are included.
class Clock {
 public:
  size_t size() const { return ticks_.size(); }
  uint64_t operator[](size_t slot) const { return slot < ticks_.size() ? ticks_[slot] : 0; }

  void Include(size_t slot, uint64_t tick) {
    if (slot >= ticks_.size()) ticks_.resize(slot + 1);
    ticks_[slot] = std::max(ticks_[slot], tick);
  }
  void Include(const Clock& other) {
    for (size_t slot = other.size(); slot-- > 0;) Include(slot, other[slot]);
  }
  void Intersect(const Clock& other) {
    for (size_t slot = 0; slot < size(); ++slot) ticks_[slot] = std::min(ticks_[slot], other[slot]);
  }

 private:
  std::vector<uint64_t> ticks_;
};

// Something that a driver call did or queued. The host's own operations have tick 0.
struct Operation {
  bool IsIn(const Clock& clock) const { return tick <= clock[slot]; }
  bool Follows(const Operation& other) const { return other.IsIn(before); }

  std::string name;   // for reports: "cuMemcpyAsync (call 7) on stream 0x130"
  uint64_t call = 0;  // the position of its call among all driver calls
  size_t slot = 0;
  uint64_t tick = 0;
  Clock before;  // everything that happens before it
};

using OperationPtr = std::shared_ptr<const Operation>;

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_OPERATION_H_
