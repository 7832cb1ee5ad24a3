#include "gangway/tensor_handle.h"

#include "host_runtime/internal/async/handle_state.h"
#include "host_runtime/internal/async/running_task.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway {
namespace {

using internal::HandleState;
using internal::Sequencer;
using internal::Task;

// Stands for whoever will set a promised tensor.
class PromisedTensor final : public Task {
 public:
  PromisedTensor() : Task(MakeRef<Sequencer>()) {}

  Ref<HandleState> Follow(const Async<AnyTensor>& tensor) {
    IssueAsPromise();
    auto state = MakeRef<HandleState>(AddResult());
    tensor.OnReady(internal::Trusted(), [self = Ref<PromisedTensor>::Share(this),
                                         state](const absl::StatusOr<AnyTensor>& value) {
      const std::optional<Alias> alias = state->Set(value);
      self->Finish(alias ? absl::MakeConstSpan(&*alias, 1) : absl::Span<const Alias>());
    });
    return state;
  }

 private:
  void Ready() override {}
};

class ReadTask final : public Task {
 public:
  explicit ReadTask(Ref<HandleState> state)
      : Task(Ref<Sequencer>::Share(&state->order()->sequencer())), state_(std::move(state)) {}

  Async<AnyTensor> Start(Access access) {
    Async<AnyTensor> value = promise_.async();
    Issue({{state_->order(), access, /*is_tensor=*/false}});
    return value;
  }

 private:
  void Ready() override {
    absl::StatusOr<AnyTensor> value = state_->Get(number());
    state_ = nullptr;
    Finish();
    promise_.Set(std::move(value));
  }

  Ref<HandleState> state_;
  Promise<AnyTensor> promise_{this};
};

// A kernel that waits for its own argument gets it as its op does.
absl::StatusOr<AnyTensor> AwaitValue(const TensorHandle& handle, HandleState& state) {
  if (internal::RunningTask::Any() && !handle.IsReady()) {
    if (const Task* holder = internal::RunningTask::HolderOf({state.order(), Access::kRead}))
      return state.Get(holder->number());
  }
  return handle.Read().Await();
}

}  // namespace

TensorHandle::TensorHandle()
    : state_(
          MakeRef<HandleState>(absl::InvalidArgumentError("the handle was never given a tensor"))) {
}

[[gnu::flatten]] TensorHandle::TensorHandle(AnyTensor tensor)
    : state_(MakeRef<HandleState>(std::move(tensor))) {}

TensorHandle::TensorHandle(const Async<AnyTensor>& tensor)
    : state_(tensor.IsReady() ? MakeRef<HandleState>(tensor.Await(internal::Trusted()))
                              : MakeRef<PromisedTensor>()->Follow(tensor)) {}

TensorHandle::TensorHandle(Ref<HandleState> state) : state_(std::move(state)) {}

HandleState& TensorHandle::state() const { return static_cast<HandleState&>(*state_); }

bool TensorHandle::IsReady() const { return state().Allows(Access::kRead); }

Async<AnyTensor> TensorHandle::Read() const { return When(internal::Trusted(), Access::kRead); }

Async<AnyTensor> TensorHandle::When(internal::Trusted /*key*/, Access access) const {
  // A reader in the parent may have held the handle's lock, so even its claim is too much.
  internal::AccessOrder* order = state().order();
  if (order != nullptr && order->lost()) return internal::LostInFork();
  if (order == nullptr || order->Allows(access)) return state().Get();
  return MakeRef<ReadTask>(Ref<HandleState>::Share(&state()))->Start(access);
}

absl::StatusOr<AnyTensor> TensorHandle::Await() const {
  GW_ASSIGN_OR_RETURN(AnyTensor tensor, AwaitValue(*this, state()));
  GW_ASSIGN_OR_RETURN(Ref<internal::TensorBox> changed, tensor.box().Changed());
  if (changed) tensor = AnyTensor(std::move(changed));
  // A host tensor in managed memory is not there until the device has written it.
  if (const DenseTensor* memory = tensor.box().memory(); memory && tensor.device().is_host()) {
    GW_ASSIGN_OR_RETURN(const Events writes,
                        memory->buffer()->allocation()->Conflicts(Access::kRead, nullptr));
    for (const Ref<Event>& write : writes) GW_RETURN_IF_ERROR(write->Wait());
  }
  return tensor;
}

}  // namespace gangway
