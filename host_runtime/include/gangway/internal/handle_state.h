// What the copies of a TensorHandle share: its value, its place in the order, and its other forms.
#ifndef GANGWAY_INTERNAL_HANDLE_STATE_H_
#define GANGWAY_INTERNAL_HANDLE_STATE_H_

#include <cstdint>
#include <limits>
#include <mutex>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "gangway/any_tensor.h"
#include "gangway/internal/ordering.h"
#include "gangway/internal/spin_lock.h"

namespace gangway::internal {

class HandleState final : public RefCounted {
 public:
  // The task number of an op that runs as it is issued.
  static constexpr uint64_t kNow = std::numeric_limits<uint64_t>::max();

  // A converted form of the value.
  struct Form {
    AnyTensor tensor;
    bool copied;
    // Users may change a legacy tensor, so what they are given is never what ops use.
    bool for_users = false;
  };

  explicit HandleState(absl::StatusOr<AnyTensor> value) : value_(std::move(value)) {}
  explicit HandleState(AnyTensor value) : value_(std::in_place, absl::in_place, std::move(value)) {}
  // Pending, until the task that made `storage` calls Set and finishes.
  explicit HandleState(const Ref<Storage>& storage) : value_(std::nullopt) {
    storage_.Offer(storage.get());
  }

  ~HandleState() override {
    if (watched_) watched_->form_holders().Remove(*this);
  }

  // Makes the storage if there is none and `sequencer` is not null.
  Storage* storage(Sequencer* sequencer = nullptr);
  // Whether `access` could happen right now.
  bool Allows(Access access) {
    Storage* claimed = storage();
    return claimed == nullptr || claimed->Allows(access);
  }

  // Whether it has a value, even one that a write has still to change.
  bool HasValue();
  // That value, unless it is an error.
  std::optional<AnyTensor> Latest();
  // The value as task `number` sees it. The caller has access.
  absl::StatusOr<AnyTensor> Get(uint64_t number = kNow);
  // Replaces the value and drops the other forms. Returns what the caller, a task, must pass to
  // Finish so that the handle is ordered with the aliases of its new value.
  std::optional<Task::Alias> Set(absl::StatusOr<AnyTensor> value);

  // Allows, Get and the forms in one: returns `look(TensorBox& value, absl::Span<const Form>)`,
  // called under the lock. Returns false unless the value can be read now and no write has failed.
  template <typename Look>
  bool Peek(Look look) {
    const std::lock_guard lock(mutex_);
    if (!value_ || !value_->ok()) [[unlikely]] {
      return false;
    }
    TensorBox& value = (*value_)->box();
    Storage* ordered = storage_.Get();
    if (ordered == nullptr) ordered = value.storage(nullptr);
    return (ordered == nullptr || ordered->Readable()) && look(value, absl::MakeConstSpan(forms_));
  }

  // Whether the caller has the only reference, and this has never been asked before. Caching a form
  // of such a handle would probably be wasted.
  bool SeemsTemporary() {
    if (!IsUnique() || asked_.load(std::memory_order_relaxed)) return false;
    asked_.store(true, std::memory_order_relaxed);
    return true;
  }

  // Finds a form for an op.
  std::optional<Form> FindForm(TensorType type, Device device);
  // Keeps `form` until `source`, the value's buffer if it has one, is written.
  void AddForm(Form form, const Ref<Buffer>& source);
  void DropForms();

 private:
  friend class FormHolders;

  SpinLock mutex_;
  std::atomic<bool> asked_{false};
  std::optional<absl::StatusOr<AnyTensor>> value_;
  absl::InlinedVector<Form, 1> forms_;
  StorageSlot storage_;

  Ref<Buffer> watched_;  // whose FormHolders this is among; they guard the two links
  HandleState* previous_holder_ = nullptr;
  HandleState* next_holder_ = nullptr;
};

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_HANDLE_STATE_H_
