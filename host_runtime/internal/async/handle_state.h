// What the copies of a TensorHandle share: its value, its place in the order, and its cached
// conversions.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_HANDLE_STATE_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_HANDLE_STATE_H_

#include <cstdint>
#include <limits>
#include <mutex>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "gangway/any_tensor.h"
#include "host_runtime/internal/base/spin_lock.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "ordering.h"

namespace gangway::internal {

// Gives two orders one order from now on.
void MergeOrders(AccessOrder& first, AccessOrder& second);

class HandleState final : public RefCounted {
 public:
  // The task number of an op that runs as it is issued.
  static constexpr uint64_t kNow = std::numeric_limits<uint64_t>::max();

  // The value as another type, or on another device.
  struct Conversion {
    AnyTensor tensor;
    bool copied;
    // Users may change a legacy tensor, so what they are given is never what ops use.
    bool for_users = false;
    uint32_t generation = 0;  // see GenerationOf
  };

  explicit HandleState(absl::StatusOr<AnyTensor> value) : value_(std::move(value)) {}
  explicit HandleState(AnyTensor value) : value_(std::in_place, absl::in_place, std::move(value)) {}
  // Pending, until the task that made `order` calls Set and finishes.
  explicit HandleState(const Ref<AccessOrder>& order) : value_(std::nullopt) {
    order_.Offer(order.get());
  }

  [[gnu::flatten]] ~HandleState() override {
    if (watched_) watched_->state().conversion_holders.Remove(*this);
  }

  // Makes the order if there is none and `sequencer` is not null.
  AccessOrder* order(Sequencer* sequencer = nullptr);
  // Whether `access` could happen right now.
  bool Allows(Access access) {
    AccessOrder* claimed = order();
    return claimed == nullptr || claimed->Allows(access);
  }

  // Whether it has a value, even one that a write has still to change.
  bool HasValue();
  // That value, unless it is an error.
  std::optional<AnyTensor> Latest();
  // The value as task `number` sees it. The caller has access.
  absl::StatusOr<AnyTensor> Get(uint64_t number = kNow);
  // Replaces the value and drops its conversions. Returns what the caller, a task, must pass to
  // Finish so that the handle is ordered with the aliases of its new value.
  std::optional<Task::Alias> Set(absl::StatusOr<AnyTensor> value);

  // The value, if `access` could happen right now and no write has failed. Else null.
  Ref<TensorBox> TryGet(Access access) {
    const std::lock_guard lock(mutex_);
    if (!value_ || !value_->ok()) [[unlikely]] {
      return nullptr;
    }
    TensorBox& value = (*value_)->box();
    AccessOrder* order = order_.Get();
    if (order == nullptr) order = value.order(nullptr);
    if (order != nullptr && (!order->Allows(access) || order->poisoned())) return nullptr;
    return Ref<TensorBox>::Share(&value);
  }

  // The first cached conversion that `accept`, which is called under the lock, returns true for.
  template <typename Predicate>
  std::optional<Conversion> FindConversion(Predicate accept) {
    const std::lock_guard lock(mutex_);
    for (const Conversion& conversion : conversions_) {
      if (accept(conversion)) return conversion;
    }
    return std::nullopt;
  }
  // Keeps `conversion` until something makes it stale. `source` is the value's memory, or null.
  void CacheConversion(Conversion conversion, const DenseTensor* source);
  // The same for a value that is made of several buffers, or of none. Only a write to the first
  // drops the conversion, so compare its generation before using it.
  void CacheConversion(Conversion conversion, absl::Span<const DenseTensor> buffers);
  // Changes with each write to the buffers that has made a conversion stale.
  static uint32_t GenerationOf(absl::Span<const DenseTensor> buffers);
  void DropConversions();

 private:
  friend class ConversionHolders;

  SpinLock mutex_;
  std::optional<absl::StatusOr<AnyTensor>> value_;
  absl::InlinedVector<Conversion, 1> conversions_;
  OrderSlot order_;

  Ref<Buffer> watched_;  // whose ConversionHolders this is among; they guard the two links
  HandleState* previous_holder_ = nullptr;
  HandleState* next_holder_ = nullptr;
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_ASYNC_HANDLE_STATE_H_
