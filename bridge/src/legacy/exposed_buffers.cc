#include "exposed_buffers.h"

#include <vector>

namespace gangway::internal {

void ExposedBuffers::Add(const Ref<Buffer>& buffer) {
  if (!buffer->read_only()) AddImport(buffer);
}

void ExposedBuffers::AddImport(const Ref<Buffer>& buffer) {
  buffer->allocation()->set_exposed(true);
  buffer->state().conversion_holders.DropAll();
  Index(buffer);
}

void ExposedBuffers::AddPart(const Ref<Buffer>& part, OrderSlot& whole) {
  Add(part);
  MergeOrders(*whole.Get(sequencer_.get()), *part->state().order.Get(sequencer_.get()));
}

void ExposedBuffers::Index(const Ref<Buffer>& buffer) {
  if (buffer->size() == 0) return;
  const AddressRange range(buffer->data(), buffer->size());
  absl::InlinedVector<std::pair<Ref<Allocation>, Ref<AccessOrder>>, 1> overlapping;
  {
    const std::lock_guard lock(mutex_);
    if (positions_.contains(buffer.get())) return;
    // Those that overlap each other have one order already. One that is being destroyed is whole
    // until it has had this lock.
    index_.ForEachInCover(range, [&](const Buffer* other) {
      overlapping.emplace_back(other->allocation(),
                               Ref<AccessOrder>::Share(other->state().order.Get(sequencer_.get())));
    });
    positions_.emplace(buffer.get(), index_.Add(range, buffer.get()));
    buffer->state().OnDestroy(
        [self = shared_from_this(), dying = buffer.get()] { self->Forget(dying); });
  }
  for (const auto& [allocation, order] : overlapping) {
    buffer->allocation()->Overlap(*allocation);
    MergeOrders(*buffer->state().order.Offer(order.get()), *order);
  }
}

void ExposedBuffers::Forget(const Buffer* buffer) {
  const std::lock_guard lock(mutex_);
  if (const auto known = positions_.extract(buffer)) index_.Remove(known.mapped());
}

void ExposedBuffers::Move(Buffer& buffer, Ref<Allocation> allocation) {
  Forget(&buffer);
  buffer.state().MoveTo(std::move(allocation));
}

std::vector<Ref<Buffer>> ExposedBuffers::Overlapping(AddressRange range) {
  std::vector<Ref<Buffer>> overlapping;
  const std::lock_guard lock(mutex_);
  index_.ForEachOverlap(range, [&](AddressRange /*covered*/, Buffer* buffer) {
    if (auto alive = ShareIfAlive(buffer)) overlapping.push_back(std::move(alive));
    return true;
  });
  return overlapping;
}

[[gnu::noinline]] Ref<Buffer> ExposedBuffers::Find(AddressRange range) {
  Ref<Buffer> found;
  const std::lock_guard lock(mutex_);
  index_.ForEachContaining(range, [&](AddressRange /*covered*/, Buffer* buffer) {
    if (!buffer->read_only()) found = ShareIfAlive(buffer);
    return !found;
  });
  return found;
}

}  // namespace gangway::internal
