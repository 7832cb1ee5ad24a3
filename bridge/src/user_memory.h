// Orders the tensors of users' own types with the memory that they share.
//
// Gangway cannot see what such a tensor is made of, until a conversion shares it. From then on the
// two have one order. But a user may wrap one tensor many times, so while that could matter,
// because such memory is being written, each is converted as it is issued, to find out where it
// lies.
#ifndef GANGWAY_BRIDGE_SRC_USER_MEMORY_H_
#define GANGWAY_BRIDGE_SRC_USER_MEMORY_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "gangway/tensor_handle.h"

namespace gangway::internal {

struct Core;

class UserMemory {
 public:
  // Held by a job until it ends.
  using Token = std::shared_ptr<void>;

  explicit UserMemory(Core& core) : core_(core) {}

  static bool IsUsers(const AnyTensor& tensor);

  // See Environment::on_share.
  void Tie(const AnyTensor& source, const AnyTensor& result);
  // Says that a pending conversion may be about to share such memory.
  void Expect() { in_use_.store(true, std::memory_order_relaxed); }

  // Call it before looking at a tensor's place in the order.
  void BeforeUse(const TensorHandle& tensor) {
    if (writers_.use_count() > 1) [[unlikely]] {
      Locate(tensor);
    }
  }
  // Call it for each tensor of a job, before the job is issued. The token may be null.
  Token Track(const std::optional<AnyTensor>& value, Access access);

 private:
  struct Reader {
    const AnyTensor tensor;
    std::optional<AnyTensor> memory;  // which keeps its address known
  };

  void Locate(const TensorHandle& tensor);
  std::optional<AnyTensor> Share(const AnyTensor& tensor);

  Core& core_;
  std::atomic<bool> in_use_{false};
  const Token writers_ = std::make_shared<char>();  // each pending write has a copy
  std::mutex mutex_;
  std::vector<std::weak_ptr<Reader>> readers_;  // pending, and not located
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_USER_MEMORY_H_
