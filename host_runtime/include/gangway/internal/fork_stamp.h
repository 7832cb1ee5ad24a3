// Tells what a process has made from what it has inherited through fork.
#ifndef GANGWAY_INTERNAL_FORK_STAMP_H_
#define GANGWAY_INTERNAL_FORK_STAMP_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace gangway::internal {

// Says whether the process has forked since this was made or renewed, and is the child. A child has
// one thread: whatever the others were to finish or unlock stays as it is for ever.
class ForkStamp {
 public:
  bool inherited() const { return generation_.load(std::memory_order_acquire) != Generation(); }
  void Renew() { generation_.store(Generation(), std::memory_order_release); }

 private:
  static uint32_t Generation();

  std::atomic<uint32_t> generation_{Generation()};
};

// The error for a child that needs something which was pending in its parent.
absl::Status LostInFork();

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_FORK_STAMP_H_
