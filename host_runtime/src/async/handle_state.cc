#include "host_runtime/internal/async/handle_state.h"

#include "host_runtime/internal/memory/buffer_state.h"

// Dropping a tensor can drop a foreign owner, so nothing here is destroyed under the lock.

namespace gangway::internal {
namespace {

// Only a task can merge orders.
class MergeTask final : public Task {
 public:
  static void Merge(AccessOrder& first, AccessOrder& second) {
    const auto task = Ref<MergeTask>::Adopt(new MergeTask(first.sequencer()));
    task->Issue({{&first, Access::kRead}});
    task->Finish({{&first, &second}});
  }

 private:
  explicit MergeTask(Sequencer& sequencer) : Task(Ref<Sequencer>::Share(&sequencer)) {}
  void Ready() override {}
};

}  // namespace

[[gnu::noinline]] void MergeOrders(AccessOrder& first, AccessOrder& second) {
  if (&first != &second) MergeTask::Merge(first, second);
}

void OrderWithBuffers(TensorBox& box) {
  AccessOrder* order = nullptr;
  for (const DenseTensor& part : box.buffers()) {
    OrderSlot& slot = part.buffer()->state().order;
    if (order == nullptr) order = slot.Get();
    if (order == nullptr) order = slot.Get(MakeRef<Sequencer>().get());
    MergeOrders(*order, *slot.Offer(order));
  }
  if (order != nullptr) box.OfferOrder(order);
}

AccessOrder* HandleState::order(Sequencer* sequencer) {
  if (AccessOrder* own = order_.Get()) return own;
  const std::lock_guard lock(mutex_);
  AccessOrder* shared = value_->ok() ? (*value_)->box().order(sequencer) : nullptr;
  return shared != nullptr ? order_.Offer(shared) : order_.Get(sequencer);
}

bool HandleState::HasValue() {
  const std::lock_guard lock(mutex_);
  return value_.has_value();
}

std::optional<AnyTensor> HandleState::Latest() {
  const std::lock_guard lock(mutex_);
  return value_ && value_->ok() ? std::optional(**value_) : std::nullopt;
}

[[gnu::noinline]] absl::StatusOr<AnyTensor> HandleState::Get(uint64_t number) {
  absl::StatusOr<AnyTensor> value = [&] {
    const std::lock_guard lock(mutex_);
    return *value_;
  }();
  if (!value.ok()) return value;
  AccessOrder* ordered = order_.Get();
  if (ordered == nullptr) ordered = value->box().order(nullptr);
  if (ordered == nullptr) return value;
  absl::Status poison = ordered->PoisonFor(number);
  // No write could have changed a read-only tensor, so a failed one does not spoil it.
  if (poison.ok() || value->box().traits().read_only) return value;
  return poison;
}

[[gnu::noinline]] std::optional<Task::Alias> HandleState::Set(absl::StatusOr<AnyTensor> value) {
  std::optional<Task::Alias> alias;
  if (AccessOrder* claimed = order_.Get(); claimed != nullptr && value.ok()) {
    AccessOrder* actual = value->box().order(&claimed->sequencer());
    if (actual != nullptr && actual != claimed) alias = {claimed, actual};
  }
  DropConversions();
  std::optional<absl::StatusOr<AnyTensor>> swapped = std::move(value);
  const std::lock_guard lock(mutex_);
  value_.swap(swapped);
  return alias;
}

void HandleState::CacheConversion(Conversion conversion, const DenseTensor* source) {
  std::optional<Conversion> stale;
  const std::lock_guard lock(mutex_);
  if (source != nullptr) {
    ConversionHolders& holders = source->buffer()->state().conversion_holders;
    if (!watched_) {
      watched_ = source->buffer();
      holders.Add(*this);
    }
    const DenseTensor* memory = conversion.tensor.box().memory();
    if (memory == nullptr || memory->buffer() != source->buffer()) holders.NoteFragile();
  }
  for (Conversion& old : conversions_) {
    if (old.tensor.type() == conversion.tensor.type() &&
        old.tensor.device() == conversion.tensor.device() &&
        old.for_users == conversion.for_users) {
      stale = std::exchange(old, std::move(conversion));
      return;
    }
  }
  conversions_.push_back(std::move(conversion));
}

void HandleState::CacheConversion(Conversion conversion, absl::Span<const DenseTensor> buffers) {
  for (const DenseTensor& part : buffers) {
    if (buffers.size() > 1) part.buffer()->state().conversion_holders.NoteFragile();
  }
  conversion.generation = GenerationOf(buffers);
  CacheConversion(std::move(conversion), buffers.empty() ? nullptr : buffers.data());
}

uint32_t HandleState::GenerationOf(absl::Span<const DenseTensor> buffers) {
  uint32_t sum = 0;
  for (const DenseTensor& part : buffers)
    sum += part.buffer()->state().conversion_holders.generation();
  return sum;
}

[[gnu::noinline]] void HandleState::DropConversions() {
  Ref<Buffer> watched;
  decltype(conversions_) stale;
  const std::lock_guard lock(mutex_);
  conversions_.swap(stale);
  watched = std::move(watched_);
  if (watched) watched->state().conversion_holders.Remove(*this);
}

void ConversionHolders::Add(HandleState& holder) {
  const std::lock_guard lock(mutex_);
  holder.previous_holder_ = nullptr;
  holder.next_holder_ = std::exchange(first_, &holder);
  if (holder.next_holder_ != nullptr) holder.next_holder_->previous_holder_ = &holder;
}

void ConversionHolders::Remove(HandleState& holder) {
  const std::lock_guard lock(mutex_);
  HandleState* previous = holder.previous_holder_;
  (previous != nullptr ? previous->next_holder_ : first_) = holder.next_holder_;
  if (holder.next_holder_ != nullptr) holder.next_holder_->previous_holder_ = previous;
}

[[gnu::noinline]] void ConversionHolders::DropAll() {
  absl::InlinedVector<Ref<HandleState>, 2> holders;
  {
    const std::lock_guard lock(mutex_);
    fragile_.store(false, std::memory_order_release);
    generation_.fetch_add(1, std::memory_order_release);
    for (HandleState* holder = first_; holder != nullptr; holder = holder->next_holder_) {
      if (auto alive = ShareIfAlive(holder)) holders.push_back(std::move(alive));
    }
  }
  for (const Ref<HandleState>& holder : holders) holder->DropConversions();
}

}  // namespace gangway::internal
