#include "user_memory.h"

#include "bridge/src/legacy/abi.h"

namespace gangway::internal {

bool UserMemory::IsUsers(const AnyTensor& tensor) {
  const TensorBox& box = tensor.box();
  return box.kind() == TensorBox::Kind::kOther && box.memory() == nullptr &&
         box.dtype() != DType::kString;
}

[[gnu::noinline]] void UserMemory::Tie(const AnyTensor& source, const AnyTensor& result) {
  if (!IsUsers(source) && !IsUsers(result)) [[likely]] {
    return;
  }
  Sequencer* sequencer = &sequencer_;
  AccessOrder& order = *source.box().order(sequencer);
  if (const DenseTensor* memory = result.box().memory()) {
    memory->buffer()->state().order.Offer(&order);
    if (memory->buffer()->allocation()->exposed() || memory->read_only())
      exposed_.Index(memory->buffer());
  }
  // The user's tensor may keep an address, and so could not follow a move.
  if (const DenseTensor* memory = source.box().memory()) exposed_.Add(memory->buffer());
  MergeOrders(order,
              IsUsers(result) ? *result.box().OfferOrder(&order) : *result.box().order(sequencer));
}

UserMemory::Token UserMemory::Track(const std::optional<AnyTensor>& value, Access access) {
  if (value && IsUsers(*value) && value->box().buffers().empty()) {
    auto reader = std::make_shared<Reader>(*value);
    const std::lock_guard lock(mutex_);
    if (readers_.size() == readers_.capacity()) {
      std::erase_if(readers_, [](const auto& each) { return each.expired(); });
      readers_.reserve(2 * readers_.size());
    }
    readers_.push_back(reader);
    has_readers_ = true;
    return reader;
  }
  if (access == Access::kRead) return nullptr;
  if (!has_readers()) return writers_;
  std::unique_lock lock(mutex_);
  const auto readers = std::exchange(readers_, {});
  has_readers_ = false;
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
      router_.Convert(tensor, {DenseTypeOn(device), device, CopyPolicy::kNever}, {});
  if (!shared.IsReady() || !shared.Await().ok()) return std::nullopt;
  return shared.Await()->tensor;
}

}  // namespace gangway::internal
