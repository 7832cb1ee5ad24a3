// Runs an op through its native kernel.
#include <map>

#include "handler.h"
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

  [[gnu::flatten]] absl::StatusOr<AnyTensor> Peek(const Value& tensor) const override {
    GW_ASSIGN_OR_RETURN(const Operand* operand, Find(tensor));
    return operand->tensor;
  }

  [[gnu::flatten]] absl::StatusOr<DenseTensor> Dense(const Value& tensor) override {
    GW_ASSIGN_OR_RETURN(Operand * operand, Find(tensor));
    const Device device = invocation_.device;
    if (operand->written) GW_RETURN_IF_ERROR(CheckWritable(*operand));
    if (!invocation_.Reuse(*operand, DenseTypeOn(device), device)) {
      Router::Request request = RequestFor(*operand);
      GW_RETURN_IF_ERROR(invocation_.Convert(*operand, request));
    }
    const DenseTensor& dense = *operand->given().box().memory();
    if (!device.is_gpu()) {
      GW_RETURN_IF_ERROR(
          context_.WaitOnHost(*dense.buffer(), operand->written ? Access::kWrite : Access::kRead));
    }
    if (operand->written) invocation_.SetWriting(true);
    if (operand->copied) NoteCopy(*operand);
    return dense;
  }

  bool IsDeclining(const absl::Status& status) const {
    return !status.ok() && (status == Decline() || status == unwritable_);
  }

  // A result is a tensor of its own, even if the kernel returned one of its arguments.
  absl::Status Adopt(Value& result) {
    auto* handle = result.As<TensorHandle>();
    const bool is_own = handle != nullptr && copies_.empty() && handle->state().IsUnique() &&
                        handle->state().TryGet(Access::kRead);
    return is_own ? absl::OkStatus() : ReboxAll(result);
  }

 private:
  [[gnu::noinline]] absl::Status ReboxAll(Value& result) {
    absl::Status status;
    ForEachTensor(result, [&](TensorHandle& each) { status.Update(Rebox(each)); });
    return status;
  }

  absl::Status Rebox(TensorHandle& result) {
    HandleState& state = result.state();
    const uint64_t number =
        invocation_.job != nullptr ? invocation_.job->number() : HandleState::kNow;
    GW_ASSIGN_OR_RETURN(AnyTensor tensor, state.HasValue() ? state.Get(number) : result.Await());
    const DenseTensor* memory = tensor.box().memory();
    const auto copy = copies_.find(memory != nullptr ? memory->buffer().get() : nullptr);
    if (copy != copies_.end()) {
      if (invocation_.call.Is(GW_OP_VIEW)) return DetachedView(*copy->second);
      GW_ASSIGN_OR_RETURN(result, invocation_.KeepCopy(*copy->second, std::move(tensor)));
      return absl::OkStatus();
    }
    if (!state.IsUnique()) result = std::move(tensor);
    return absl::OkStatus();
  }

  Router::Request RequestFor(const Operand& operand) const {
    const Device device = invocation_.device;
    Router::Request request = invocation_.Request(DenseTypeOn(device), device);
    if (operand.written) request.copy = CopyPolicy::kNever;
    return request;
  }

  // Otherwise the kernel may decline with this error.
  [[gnu::noinline]] absl::Status CheckWritable(const Operand& operand) {
    const Router::Request request = RequestFor(operand);
    absl::Status allowed;
    if (operand.tensor.type() != request.to || operand.tensor.device() != request.device)
      allowed = invocation_.services.router().Plan(operand.tensor, request).status();
    if (allowed.ok() && !operand.converted) allowed = invocation_.NoteWrite(operand);
    return allowed.ok() ? allowed : unwritable_ = absl::UnimplementedError(allowed.message());
  }

  [[gnu::noinline]] void NoteCopy(Operand& operand) {
    copies_[operand.given().box().memory()->buffer().get()] = &operand;
  }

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
  std::map<const Buffer*, Operand*> copies_;
};

class KernelHandler final : public Handler {
 public:
  KernelHandler(const NativeKernel& kernel, Pointer next)
      : kernel_(kernel), next_(std::move(next)) {}

  [[gnu::flatten]] absl::Status Run(Invocation& invocation, Values& results) const override {
    absl::Status status = Try(invocation, results);
    if (invocation.kernel_declined.ok()) return status;
    results.clear();
    invocation.SetWriting(false);
    return next_->Run(invocation, results);
  }

 private:
  absl::Status Try(Invocation& invocation, Values& results) const {
    if (invocation.call.lacks_args) return invocation.kernel_declined = Decline();
    for (const size_t written : kernel_.writes) {
      if (written < invocation.call.args.size()) continue;
      return invocation.kernel_declined = InvalidArgument(
                 "KernelOptions::writes names argument ", written, ", and the call has ",
                 invocation.call.args.size(), " by position");
    }
    if (invocation.Defer(invocation.at_hand() && kernel_.cost.quick())) return absl::OkStatus();
    OpCounters& counters = *invocation.call.counters;
    const uint64_t weight = invocation.TimingWeight(kernel_.cost, counters.native_calls);
    const std::optional<Stopwatch> stopwatch =
        weight != 0 ? Stopwatch() : std::optional<Stopwatch>();

    GW_RETURN_IF_ERROR(PrepareWrites(invocation));
    NativeCall call(invocation);
    auto values = Guarded<absl::StatusOr<Values>>([&] { return kernel_.function(call); });
    absl::Status status = values.status();
    for (size_t i = 0; status.ok() && i < values->size(); ++i)
      results.push_back(std::move((*values)[i]));
    for (Value& result : results) status.Update(call.Adopt(result));

    const uint64_t ns = stopwatch ? stopwatch->ElapsedNs() : 0;
    if (stopwatch && invocation.at_hand()) kernel_.cost.Note(ns);
    if (call.IsDeclining(status)) return invocation.kernel_declined = status;
    counters.native_calls.Add();
    if (stopwatch) counters.native_ns.Add(weight * ns);
    return status;
  }

  const NativeKernel& kernel_;
  const Pointer next_;
};

}  // namespace

Handler::Pointer WithKernel(const NativeKernel& kernel, Handler::Pointer next) {
  return std::make_unique<KernelHandler>(kernel, std::move(next));
}

}  // namespace gangway::internal
