#include "exposed_buffers.h"

#include <vector>

namespace gangway::internal {
namespace {

// Only a task can merge storages.
class MergeTask final : public Task {
 public:
  static void Merge(Storage& first, Storage& second) {
    const auto task = Ref<MergeTask>::Adopt(new MergeTask);
    task->Issue({{&first, Access::kRead}});
    task->Finish({{&first, &second}});
  }

 private:
  MergeTask() : Task(MakeRef<Sequencer>()) {}
  void Ready() override {}
};

}  // namespace

void MergeOrders(Storage& first, Storage& second) {
  if (&first != &second) MergeTask::Merge(first, second);
}

void ExposedBuffers::Add(const Ref<Buffer>& buffer) {
  if (!buffer->read_only()) AddImport(buffer);
}

void ExposedBuffers::AddImport(const Ref<Buffer>& buffer) {
  buffer->allocation()->set_exposed(true);
  buffer->form_holders().DropAll();
  if (buffer->size() == 0) return;
  const AddressRange range(buffer->data(), buffer->size());
  std::vector<Ref<Buffer>> overlapping;
  {
    const std::lock_guard lock(mutex_);
    if (positions_.contains(buffer.get())) return;
    index_.ForEachOverlap(range, [&](AddressRange /*covered*/, Buffer* other) {
      if (auto alive = ShareIfAlive(other)) overlapping.push_back(std::move(alive));
      return true;
    });
    positions_.emplace(buffer.get(), index_.Add(range, buffer.get()));
    buffer->OnDestroy(Trusted(),
                      [self = shared_from_this(), dying = buffer.get()] { self->Forget(dying); });
  }
  for (const Ref<Buffer>& other : overlapping) {
    buffer->allocation()->Overlap(*other->allocation());
    const auto sequencer = MakeRef<Sequencer>();
    MergeOrders(*buffer->storage().Get(sequencer.get()), *other->storage().Get(sequencer.get()));
  }
}

void ExposedBuffers::Forget(const Buffer* buffer) {
  const std::lock_guard lock(mutex_);
  if (const auto known = positions_.extract(buffer)) index_.Remove(known.mapped());
}

void ExposedBuffers::Move(Buffer& buffer, Ref<Allocation> allocation) {
  if (buffer.allocation()->exposed()) Forget(&buffer);
  buffer.MoveTo(std::move(allocation));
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
  index_.ForEachOverlap(range, [&](AddressRange covered, Buffer* buffer) {
    if (!buffer->read_only() && covered.Contains(range)) found = ShareIfAlive(buffer);
    return !found;
  });
  return found;
}

}  // namespace gangway::internal
