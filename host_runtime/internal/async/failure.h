// The failure of a write or a stateful op, which has to reach someone.
//
// Its error travels like any other, to the op's results and to the readers of what it spoilt.
// Whatever hands an error to the caller calls NoteHeard, which finds the failure that it came from.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_FAILURE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_FAILURE_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "gangway/ref.h"

namespace gangway::internal {

class Sequencer;

class Failure final : public RefCounted {
 public:
  // Of task `number`. If `error` is another failure's, whoever hears this one has heard that too.
  Failure(const absl::Status& error, Sequencer& sequencer, uint64_t number);
  ~Failure() override;

  const absl::Status& error() const { return error_; }
  uint64_t number() const { return number_; }

  void MarkHeard();
  bool heard() const { return heard_at() != 0; }
  // Its place among the tasks, or 0.
  uint64_t heard_at() const { return heard_at_.load(std::memory_order_acquire); }
  // Whether task `number` was issued after the failed one, by a caller who did not know.
  bool Concerns(uint64_t number) const {
    const uint64_t until = heard_at();
    return number_ < number && (until == 0 || number < until);
  }

 private:
  const absl::Status error_;
  const Ref<Sequencer> sequencer_;
  const uint64_t number_;
  Ref<Failure> cause_;  // has no cause of its own
  std::atomic<uint64_t> heard_at_{0};
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_FAILURE_H_
