// Who touched which bytes of one allocation, as far as a later operation could still race with it.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HISTORY_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HISTORY_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "gangway/simulator.h"
#include "operation.h"

namespace gangway::simulator {

// Byte offsets from `begin` up to `end`.
struct Range {
  size_t begin;
  size_t end;
};

// Sorted, disjoint and none empty.
using Ranges = std::vector<Range>;

struct Access {
  OperationPtr operation;
  gw_sim_access mode;
  Ranges ranges;
};

// Collects a kernel's accesses, which come one element at a time and in any order. Its cost follows
// the bytes touched rather than the allocation's size.
class Footprint {
 public:
  void Mark(size_t offset, size_t size);
  Ranges ToRanges() const;

 private:
  static constexpr size_t kPageSize = 16384;
  std::vector<std::unique_ptr<char[]>> pages_;  // a flag per byte; null where all are clear
};

class History {
 public:
  struct Conflict {
    OperationPtr operation;
    gw_sim_access mode;
    Range overlap;
  };

  // Adds `access` and returns an earlier one that it races with, if any. Accesses must arrive in an
  // order that respects happens-before, as the order in which they run does. `seen` holds the
  // operations that all future accesses follow; they are forgotten.
  std::optional<Conflict> Record(Access access, const Clock& seen);

 private:
  std::vector<Access> accesses_;
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_HISTORY_H_
