// For living through a fork. ForkStamp is the check to use wherever speed does not count.
#ifndef GANGWAY_HOST_RUNTIME_SRC_FORK_H_
#define GANGWAY_HOST_RUNTIME_SRC_FORK_H_

#include <atomic>
#include <tuple>
#include <utility>

namespace gangway::internal {

// A flag that turns false in the child of a fork. Reading it is one relaxed load.
class ClearedByFork {
 public:
  explicit ClearedByFork(bool value);
  ~ClearedByFork();
  ClearedByFork(const ClearedByFork&) = delete;
  ClearedByFork& operator=(const ClearedByFork&) = delete;

  bool get() const { return value_.load(std::memory_order_relaxed); }
  void set(bool value) { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<bool> value_;
};

// Keeps an object for ever, where destroying it would need a thread of the parent's.
template <typename T>
void Abandon(T object) {
  std::ignore = new T(std::move(object));
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_FORK_H_
