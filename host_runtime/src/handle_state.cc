#include "gangway/internal/handle_state.h"

// Dropping a tensor can drop a foreign owner, so nothing here is destroyed under the lock.

namespace gangway::internal {

Storage* HandleState::storage(Sequencer* sequencer) {
  if (Storage* own = storage_.Get()) return own;
  const std::lock_guard lock(mutex_);
  Storage* shared = value_->ok() ? (*value_)->box().storage(sequencer) : nullptr;
  return shared != nullptr ? storage_.Offer(shared) : storage_.Get(sequencer);
}

bool HandleState::HasValue() {
  const std::lock_guard lock(mutex_);
  return value_.has_value();
}

std::optional<AnyTensor> HandleState::Latest() {
  const std::lock_guard lock(mutex_);
  return value_ && value_->ok() ? std::optional(**value_) : std::nullopt;
}

absl::StatusOr<AnyTensor> HandleState::Get(uint64_t number) {
  absl::StatusOr<AnyTensor> value = [&] {
    const std::lock_guard lock(mutex_);
    return *value_;
  }();
  if (!value.ok()) return value;
  Storage* ordered = storage_.Get();
  if (ordered == nullptr) ordered = value->box().storage(nullptr);
  if (ordered == nullptr) return value;
  absl::Status poison = ordered->PoisonFor(number);
  // No write could have changed a read-only tensor, so a failed one does not spoil it.
  if (poison.ok() || value->box().traits().read_only) return value;
  return poison;
}

std::optional<Task::Alias> HandleState::Set(absl::StatusOr<AnyTensor> value) {
  std::optional<Task::Alias> alias;
  if (Storage* claimed = storage_.Get(); claimed != nullptr && value.ok()) {
    Storage* actual = value->box().storage(&claimed->sequencer());
    if (actual != nullptr && actual != claimed) alias = {claimed, actual};
  }
  DropForms();
  std::optional<absl::StatusOr<AnyTensor>> swapped = std::move(value);
  const std::lock_guard lock(mutex_);
  value_.swap(swapped);
  return alias;
}

std::optional<HandleState::Form> HandleState::FindForm(TensorType type, Device device) {
  const std::lock_guard lock(mutex_);
  for (const Form& form : forms_) {
    if (!form.for_users && form.tensor.type() == type && form.tensor.device() == device)
      return form;
  }
  return std::nullopt;
}

void HandleState::AddForm(Form form, const Ref<Buffer>& source) {
  std::optional<Form> stale;
  const std::lock_guard lock(mutex_);
  if (source && !watched_) {
    watched_ = source;
    source->form_holders().Add(*this);
  }
  for (Form& old : forms_) {
    if (old.tensor.type() == form.tensor.type() && old.tensor.device() == form.tensor.device() &&
        old.for_users == form.for_users) {
      stale = std::exchange(old, std::move(form));
      return;
    }
  }
  forms_.push_back(std::move(form));
}

void HandleState::DropForms() {
  Ref<Buffer> watched;
  decltype(forms_) stale;
  const std::lock_guard lock(mutex_);
  forms_.swap(stale);
  watched = std::move(watched_);
  if (watched) watched->form_holders().Remove(*this);
}

void FormHolders::Add(HandleState& holder) {
  const std::lock_guard lock(mutex_);
  holder.previous_holder_ = nullptr;
  holder.next_holder_ = std::exchange(first_, &holder);
  if (holder.next_holder_ != nullptr) holder.next_holder_->previous_holder_ = &holder;
}

void FormHolders::Remove(HandleState& holder) {
  const std::lock_guard lock(mutex_);
  HandleState* previous = holder.previous_holder_;
  (previous != nullptr ? previous->next_holder_ : first_) = holder.next_holder_;
  if (holder.next_holder_ != nullptr) holder.next_holder_->previous_holder_ = previous;
}

void FormHolders::DropAll() {
  absl::InlinedVector<Ref<HandleState>, 2> holders;
  {
    const std::lock_guard lock(mutex_);
    for (HandleState* holder = first_; holder != nullptr; holder = holder->next_holder_) {
      if (auto alive = ShareIfAlive(holder)) holders.push_back(std::move(alive));
    }
  }
  for (const Ref<HandleState>& holder : holders) holder->DropForms();
}

}  // namespace gangway::internal
