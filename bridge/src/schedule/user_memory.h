// Orders the tensors of users' own types with the memory that they share.
//
// Gangway cannot see what such a tensor is made of, until a conversion shares it. From then on the
// two have one order. But a user may wrap one tensor many times, so while that could matter,
// because a write is pending too, each is converted at once to find out where it lies.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_USER_MEMORY_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_USER_MEMORY_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "bridge/src/legacy/exposed_buffers.h"
#include "gangway/tensor_handle.h"
#include "registry/internal/router.h"

namespace gangway::internal {

class UserMemory {
 public:
  // Held by a job until it ends.
  using Token = std::shared_ptr<void>;

  UserMemory(Router& router, ExposedBuffers& exposed, Sequencer& sequencer)
      : router_(router), exposed_(exposed), sequencer_(sequencer) {}

  Sequencer& sequencer() const { return sequencer_; }

  static bool IsUsers(const AnyTensor& tensor);

  // See Environment::on_share.
  void Tie(const AnyTensor& source, const AnyTensor& result);

  // Call it before looking at a tensor's place in the order.
  void BeforeUse(const TensorHandle& tensor) {
    if (writers_.use_count() > 1) [[unlikely]] {
      Locate(tensor);
    }
  }
  // Whether a write may concern a pending read of such a tensor, and so needs Track.
  bool has_readers() const { return has_readers_.load(std::memory_order_acquire); }
  // Call it for each tensor of a job, before the job is issued. The token may be null.
  Token Track(const std::optional<AnyTensor>& value, Access access);

 private:
  struct Reader {
    const AnyTensor tensor;
    std::optional<AnyTensor> memory;  // which keeps its address known
  };

  void Locate(const TensorHandle& tensor);
  std::optional<AnyTensor> Share(const AnyTensor& tensor);

  Router& router_;
  ExposedBuffers& exposed_;
  Sequencer& sequencer_;
  std::atomic<bool> has_readers_{false};
  const Token writers_ = std::make_shared<char>();  // each pending write has a copy
  std::mutex mutex_;
  std::vector<std::weak_ptr<Reader>> readers_;  // pending, and not located
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_USER_MEMORY_H_
