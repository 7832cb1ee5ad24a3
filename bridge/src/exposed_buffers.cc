#include "exposed_buffers.h"

#include <vector>

namespace gangway::internal {
namespace {

// Only a task can merge storages.
class MergeTask final : public Task {
 public:
  static void Merge(const Buffer& a, const Buffer& b) {
    const auto task = Ref<MergeTask>::Adopt(new MergeTask);
    Storage* first = a.storage().Get(&task->sequencer());
    Storage* second = b.storage().Get(&task->sequencer());
    task->Issue({{first, Access::kRead}});
    task->Finish({{first, second}});
  }

 private:
  MergeTask() : Task(MakeRef<Sequencer>()) {}
  void Ready() override {}
};

}  // namespace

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
    bool known = false;
    index_.ForEachOverlap(range, [&](AddressRange /*covered*/, Buffer* other) {
      known = other == buffer.get();
      if (auto alive = Ref<Buffer>::ShareIfAlive(other)) overlapping.push_back(std::move(alive));
      return !known;
    });
    if (known) return;
    buffer->OnDestroy([self = shared_from_this(), position = index_.Add(range, buffer.get())] {
      const std::lock_guard lock(self->mutex_);
      self->index_.Remove(position);
    });
  }
  for (const Ref<Buffer>& other : overlapping) {
    buffer->allocation()->Overlap(*other->allocation());
    MergeTask::Merge(*buffer, *other);
  }
}

std::vector<Ref<Buffer>> ExposedBuffers::Overlapping(AddressRange range) {
  std::vector<Ref<Buffer>> overlapping;
  const std::lock_guard lock(mutex_);
  index_.ForEachOverlap(range, [&](AddressRange /*covered*/, Buffer* buffer) {
    if (auto alive = Ref<Buffer>::ShareIfAlive(buffer)) overlapping.push_back(std::move(alive));
    return true;
  });
  return overlapping;
}

Ref<Buffer> ExposedBuffers::Find(AddressRange range) {
  for (const Ref<Buffer>& buffer : Overlapping(range)) {
    if (!buffer->read_only() && AddressRange(buffer->data(), buffer->size()).Contains(range))
      return buffer;
  }
  return nullptr;
}

}  // namespace gangway::internal
