// Where a buffer or a tensor keeps its place in the order of ops.
#ifndef GANGWAY_INTERNAL_ORDER_SLOT_H_
#define GANGWAY_INTERNAL_ORDER_SLOT_H_

#include <atomic>

namespace gangway::internal {

class AccessOrder;
class Sequencer;

// An AccessOrder that is made when first needed.
class OrderSlot {
 public:
  OrderSlot() = default;
  OrderSlot(const OrderSlot&) = delete;
  OrderSlot& operator=(const OrderSlot&) = delete;
  ~OrderSlot() {
    if (AccessOrder* order = order_.load(std::memory_order_relaxed)) Drop(order);
  }

  // Makes the order if there is none and `sequencer` is not null.
  AccessOrder* Get(Sequencer* sequencer = nullptr) {
    AccessOrder* order = order_.load(std::memory_order_acquire);
    return order != nullptr || sequencer == nullptr ? order : Make(*sequencer);
  }
  // Fills the slot if it is empty. Returns what it holds.
  AccessOrder* Offer(AccessOrder* order);

 private:
  static void Drop(AccessOrder* order);
  AccessOrder* Make(Sequencer& sequencer);

  std::atomic<AccessOrder*> order_{nullptr};
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_ORDER_SLOT_H_
