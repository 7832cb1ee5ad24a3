// Runs an op through its native kernel.
#include "invocation.h"
#include "writes.h"

namespace gangway::internal {
namespace {

class NativeCall final : public KernelCall {
 public:
  explicit NativeCall(Invocation& invocation)
      : invocation_(invocation), context_(invocation.Context(invocation.device)) {}

  absl::Span<const Value> args() const override { return invocation_.call.args; }
  absl::Span<const Attr> attrs() const override { return invocation_.call.attrs; }
  const ConversionContext& context() const override { return context_; }

  absl::StatusOr<AnyTensor> Peek(const Value& tensor) const override {
    GW_ASSIGN_OR_RETURN(const Operand* operand, Find(tensor));
    return operand->tensor;
  }

  absl::StatusOr<DenseTensor> Dense(const Value& tensor) override {
    GW_ASSIGN_OR_RETURN(Operand * operand, Find(tensor));
    const Device device = invocation_.device;
    Router::Request request = invocation_.Request(DenseTypeOn(device), device);
    if (operand->written) {
      request.copy = CopyPolicy::kNever;
      const auto plan = invocation_.core.router().Plan(operand->tensor, request);
      absl::Status allowed = plan.status();
      if (allowed.ok() && !operand->form) allowed = invocation_.NoteWrite(*operand);
      if (!allowed.ok()) return unwritable_ = absl::UnimplementedError(allowed.message());
    }
    GW_RETURN_IF_ERROR(invocation_.Load(*operand, request));
    const DenseTensor& dense = *operand->form->box().memory();
    if (!device.is_gpu()) {
      GW_RETURN_IF_ERROR(
          context_.WaitOnHost(*dense.buffer(), operand->written ? Access::kWrite : Access::kRead));
    }
    if (operand->written) invocation_.SetWriting(true);
    if (operand->copied) copies_[dense.buffer().get()] = operand;
    return dense;
  }

  bool IsDeclining(const absl::Status& status) const {
    return !status.ok() && (status == Decline() || status == unwritable_);
  }

  // A result is a tensor of its own, even if the kernel returned one of its arguments.
  absl::Status Rebox(TensorHandle& result) {
    HandleState& state = result.state();
    const uint64_t number =
        invocation_.job != nullptr ? invocation_.job->number() : HandleState::kNow;
    GW_ASSIGN_OR_RETURN(AnyTensor tensor, state.HasValue() ? state.Get(number) : result.Await());
    const DenseTensor* memory = tensor.box().memory();
    if (Operand* operand = memory != nullptr ? copies_.lookup(memory->buffer().get()) : nullptr) {
      const LegacyOp* legacy = invocation_.call.legacy;
      if (legacy != nullptr && (legacy->flags & GW_OP_VIEW) != 0) return DetachedView(*operand);
      GW_ASSIGN_OR_RETURN(result, invocation_.KeepCopy(*operand, std::move(tensor)));
      return absl::OkStatus();
    }
    if (!state.IsUnique()) result = std::move(tensor);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Operand*> Find(const Value& value) const {
    const auto* handle = value.As<TensorHandle>();
    Operand* found = handle != nullptr ? invocation_.Find(&handle->state()) : nullptr;
    if (found == nullptr)
      return InvalidArgument("an argument that its kernel takes as a tensor is not one");
    return found;
  }

  Invocation& invocation_;
  const ConversionContext context_;
  absl::Status unwritable_;
  llvm::DenseMap<const Buffer*, Operand*> copies_;
};

}  // namespace

absl::StatusOr<Values> RunNative(Invocation& invocation, const NativeKernel& kernel,
                                 bool& declined) {
  for (const size_t written : kernel.writes) {
    declined = written >= invocation.call.args.size();
    if (declined) {
      return InvalidArgument("KernelOptions::writes names argument ", written,
                             ", and the call has ", invocation.call.args.size(), " by position");
    }
  }
  const bool at_hand = invocation.OperandsAtHand();
  if (invocation.Defer(at_hand && kernel.pace.quick())) return Values();
  const Stopwatch stopwatch;
  GW_RETURN_IF_ERROR(PrepareWrites(invocation));
  NativeCall call(invocation);
  auto values = Guarded<absl::StatusOr<Values>>([&] { return kernel.function(call); });
  absl::Status status = values.status();
  for (Value& value : status.ok() ? absl::MakeSpan(*values) : absl::Span<Value>()) {
    ForEachTensor(value, [&](TensorHandle& result) { status.Update(call.Rebox(result)); });
  }
  invocation.UpdateCaches();

  const uint64_t ns = stopwatch.ElapsedNs();
  if (at_hand) kernel.pace.Note(ns);
  declined = call.IsDeclining(status);
  if (declined) return status;
  invocation.call.op->counters.native_calls.Add();
  invocation.call.op->counters.native_ns.Add(ns);
  GW_RETURN_IF_ERROR(status);
  return values;
}

}  // namespace gangway::internal
