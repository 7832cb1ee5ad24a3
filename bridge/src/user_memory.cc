#include "user_memory.h"

#include "core.h"

namespace gangway::internal {

bool UserMemory::IsUsers(const AnyTensor& tensor) {
  const TensorBox& box = tensor.box();
  return box.kind() == TensorBox::Kind::kOther && box.memory() == nullptr &&
         box.dtype() != DType::kString;
}

void UserMemory::Tie(const AnyTensor& source, const AnyTensor& result) {
  if (!IsUsers(source) && !IsUsers(result)) [[likely]] {
    return;
  }
  Expect();
  Sequencer* sequencer = &core_.scheduler->sequencer();
  Storage& order = *source.box().storage(sequencer);
  if (const DenseTensor* memory = result.box().memory()) {
    memory->buffer()->storage().Offer(&order);
    if (memory->buffer()->allocation()->exposed() || memory->read_only())
      core_.host.exposed->Index(memory->buffer());
  }
  // The user's tensor may keep an address, and so could not follow a move.
  if (const DenseTensor* memory = source.box().memory()) core_.host.exposed->Add(memory->buffer());
  MergeOrders(order, *result.box().storage(sequencer));
}

UserMemory::Token UserMemory::Track(const std::optional<AnyTensor>& value, Access access) {
  if (value && IsUsers(*value)) {
    auto reader = std::make_shared<Reader>(*value);
    const std::lock_guard lock(mutex_);
    if (readers_.size() == readers_.capacity()) {
      std::erase_if(readers_, [](const auto& each) { return each.expired(); });
      readers_.reserve(2 * readers_.size());
    }
    readers_.push_back(reader);
    return reader;
  }
  if (access == Access::kRead || !in_use_.load(std::memory_order_relaxed)) return nullptr;
  // A result that is not there yet may turn out to be such memory.
  const DenseTensor* memory = value ? value->box().memory() : nullptr;
  if (value && (memory == nullptr || !memory->buffer()->allocation()->exposed())) return nullptr;
  std::unique_lock lock(mutex_);
  const auto readers = std::exchange(readers_, {});
  lock.unlock();
  for (const std::weak_ptr<Reader>& each : readers) {
    if (const std::shared_ptr<Reader> reader = each.lock()) reader->memory = Share(reader->tensor);
  }
  return writers_;
}

[[gnu::noinline]] void UserMemory::Locate(const TensorHandle& tensor) {
  if (const auto value = tensor.state().Latest(); value && IsUsers(*value)) Share(*value);
}

// Nothing if it does not share at once. Whoever needs the tensor gets any error.
std::optional<AnyTensor> UserMemory::Share(const AnyTensor& tensor) {
  const Device device = tensor.device();
  const auto shared =
      core_.router().Convert(tensor, {DenseTypeOn(device), device, CopyPolicy::kNever}, {});
  if (!shared.IsReady() || !shared.Await().ok()) return std::nullopt;
  return shared.Await()->tensor;
}

}  // namespace gangway::internal
