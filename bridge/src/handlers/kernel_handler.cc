// Runs an op through its native kernel.
#include <map>

#include "handler.h"
#include "writes.h"

namespace gangway::internal {
namespace {

// Marks a kernel as running on this thread.
class RunningKernel {
 public:
  explicit RunningKernel(const NativeKernel& kernel)
      : kernel_(kernel), outer_(std::exchange(innermost_, this)) {}
  RunningKernel(const RunningKernel&) = delete;
  RunningKernel& operator=(const RunningKernel&) = delete;
  ~RunningKernel() { innermost_ = outer_; }

  bool IsInsideItself() const {
    for (const RunningKernel* each = outer_; each != nullptr; each = each->outer_) {
      if (&each->kernel_ == &kernel_) return true;
    }
    return false;
  }

 private:
  static inline thread_local constinit const RunningKernel* innermost_ = nullptr;

  const NativeKernel& kernel_;
  const RunningKernel* const outer_;
};

class NativeCall final : public KernelCall {
 public:
  NativeCall(Invocation& invocation, const BoundArguments& bound)
      : invocation_(invocation), bound_(bound), context_(invocation.Context(invocation.device)) {}

  absl::Span<const Value> args() const override { return bound_.args; }
  absl::Span<const Attr> attrs() const override { return bound_.attrs; }
  std::string_view name(size_t position) const override {
    const Schema* schema = invocation_.call.schema;
    if (schema == nullptr || position >= schema->num_positional()) return {};
    return schema->parameters()[position].name;
  }
  const ConversionContext& context() const override { return context_; }

  [[gnu::flatten]] absl::StatusOr<AnyTensor> Peek(const Value& tensor) const override {
    GW_ASSIGN_OR_RETURN(const Operand* operand, Find(tensor));
    return operand->tensor;
  }

  [[gnu::flatten]] absl::StatusOr<DenseTensor> Dense(const Value& tensor) override {
    GW_ASSIGN_OR_RETURN(const Operand* operand, Give(tensor, DenseTypeOn(invocation_.device)));
    return *operand->given().box().memory();
  }

  absl::StatusOr<AnyTensor> Convert(const Value& tensor, TensorType to) override {
    GW_ASSIGN_OR_RETURN(const Operand* operand, Give(tensor, to));
    return operand->given();
  }

  bool Writes(const Value& tensor) const override {
    const absl::StatusOr<Operand*> operand = Find(tensor);
    return operand.ok() && (*operand)->written;
  }

  absl::StatusOr<DenseTensor> Output(size_t index, DType dtype, Dims shape) override {
    const std::vector<DenseTensor>* wanted = invocation_.call.destinations;
    if (wanted == nullptr || index >= wanted->size() || (*wanted)[index].dtype() != dtype ||
        (*wanted)[index].shape() != shape) [[likely]] {
      absl::StatusOr<DenseTensor> made = context_.Allocate(dtype, shape);
      if (invocation_.device.is_added() && made.ok()) [[unlikely]] {
        GW_RETURN_IF_ERROR(MakeReady(*made, Access::kWrite));
      }
      return made;
    }
    GW_RETURN_IF_ERROR(MakeReady((*wanted)[index], Access::kWrite));
    invocation_.SetWriting(true);
    return (*wanted)[index];
  }

  bool IsDeclining(const absl::Status& status) const {
    return !status.ok() && (ReasonForDeclining(status) || status == unwritable_);
  }

  // A result is a tensor of its own, even if the kernel returned one of its arguments.
  absl::Status Adopt(Value& result) {
    auto* handle = result.As<TensorHandle>();
    const bool is_own = handle != nullptr && copies_.empty() && handle->state().IsUnique() &&
                        handle->state().TryGet(Access::kRead);
    return is_own ? absl::OkStatus() : ReboxAll(result);
  }

  // An added device has one stream, so its kernels need only queue their work. This records that in
  // all that the kernel was given, and in what it has made by itself.
  [[gnu::noinline]] absl::Status RecordWork(Values& results) {
    const Device device = invocation_.device;
    if (!invocation_.services.added(device).queues_work()) return absl::OkStatus();
    const auto note = [&](const DenseTensor& made) {
      if (made.device() != device || made.read_only()) return;
      on_device_.try_emplace(made.buffer().get(), made.buffer(), Access::kWrite);
    };
    for (Value& result : results) {
      ForEachTensor(result, [&](const TensorHandle& handle) {
        const std::optional<AnyTensor> value = handle.state().Latest();
        // An argument that it has only passed on may be in use on the host.
        if (!value || invocation_.Find(&handle.state()) != nullptr) return;
        if (const auto* dense = value->As<DenseDeviceTensor>()) note(*dense);
        std::ranges::for_each(value->box().buffers(), note);
      });
    }
    if (on_device_.empty()) return absl::OkStatus();
    absl::InlinedVector<BufferUse, 4> uses;
    for (const auto& [buffer, use] : on_device_) uses.push_back({buffer, use.second});
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context_.stream());
    GW_ASSIGN_OR_RETURN(Ref<Event> done, stream->Submit(uses, absl::OkStatus));
    size_t written = 0;
    for (const BufferUse& use : uses) {
      written += use.access == Access::kWrite ? use.buffer->size() : 0;
      // A framework's user may touch that alias next.
      if (invocation_.call.options->intercepted && use.buffer->allocation()->aliased_on_host())
        GW_RETURN_IF_ERROR(context_.WaitOnHost(*use.buffer, Access::kWrite));
    }
    const Services& services = invocation_.services;
    return services.added(device).Throttle(context_, std::move(done), written,
                                           services.max_pending_bytes);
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

  absl::StatusOr<Operand*> Give(const Value& tensor, TensorType type) {
    GW_ASSIGN_OR_RETURN(Operand * operand, Find(tensor));
    const Device device = invocation_.device;
    if (operand->written) GW_RETURN_IF_ERROR(CheckWritable(*operand, type));
    if (!invocation_.Reuse(*operand, type, device)) {
      Router::Request request = RequestFor(*operand, type);
      GW_RETURN_IF_ERROR(invocation_.Convert(*operand, request));
    }
    if (operand->written) invocation_.SetWriting(true);
    const DenseTensor* dense = operand->given().box().memory();
    if (dense != nullptr && operand->copied) NoteCopy(*operand);
    if (dense == nullptr && !operand->copied) dense = operand->tensor.box().memory();
    const Access access = operand->written ? Access::kWrite : Access::kRead;
    if (dense != nullptr) GW_RETURN_IF_ERROR(MakeReady(*dense, access));
    if (device.is_added()) [[unlikely]] {
      for (const DenseTensor& part : operand->given().box().buffers())
        GW_RETURN_IF_ERROR(MakeReady(part, access));
    }
    return operand;
  }

  // For the kernel to touch. On a GPU, its own Submit sees to that.
  absl::Status MakeReady(const DenseTensor& tensor, Access access) {
    if (invocation_.device.is_host()) return context_.WaitOnHost(*tensor.buffer(), access);
    return invocation_.device.is_added() ? BringToDevice(tensor, access) : absl::OkStatus();
  }

  [[gnu::noinline]] absl::Status BringToDevice(const DenseTensor& tensor, Access access) {
    if (tensor.device() != invocation_.device) return absl::OkStatus();
    Services& services = invocation_.services;
    GW_RETURN_IF_ERROR(services.added(invocation_.device)
                           .ToDevice(context_, {tensor.buffer().get(), access},
                                     services.AllowsCopies(*invocation_.call.options)));
    Access& noted =
        on_device_.try_emplace(tensor.buffer().get(), tensor.buffer(), access).first->second.second;
    noted = std::max(noted, access);
    return absl::OkStatus();
  }

  Router::Request RequestFor(const Operand& operand, TensorType type) const {
    Router::Request request = invocation_.Request(type, invocation_.device);
    if (operand.written) request.copy = CopyPolicy::kNever;
    return request;
  }

  // Otherwise the kernel may decline with this error.
  [[gnu::noinline]] absl::Status CheckWritable(const Operand& operand, TensorType type) {
    const Router::Request request = RequestFor(operand, type);
    Router& router = invocation_.services.router();
    absl::Status allowed;
    if (operand.tensor.type() != request.to || operand.tensor.device() != request.device) {
      // Only trying tells whether a user's share would decline.
      const bool foreseen =
          type == DenseTypeOn(invocation_.device) && !UserMemory::IsUsers(operand.tensor);
      allowed = foreseen ? router.Plan(operand.tensor, request).status()
                         : router.Explain(operand.tensor, request).status();
    }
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
  const BoundArguments& bound_;
  const ConversionContext context_;
  absl::Status unwritable_;
  std::map<const Buffer*, Operand*> copies_;
  std::map<const Buffer*, std::pair<Ref<Buffer>, Access>> on_device_;  // if that is an added one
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
  // For arguments that do not fit the schema, the plugin has the better error.
  absl::Status WhyNotAsked(const Invocation& invocation, const RunningKernel& running,
                           BoundArguments& bound) const {
    const Call& call = invocation.call;
    if (invocation.ViewsALazyTensor())
      return Decline("it is a view of a lazy conjugate or negation");
    if (call.lacks_args) return Decline("Gangway has no value for one of its arguments");
    if (running.IsInsideItself()) return Decline("the kernel itself made the call");
    if (call.writes() && !kernel_.is_builtin && call.legacy != nullptr && !call.Is(GW_OP_VIEW) &&
        WritesOverItself(invocation)) {
      return Decline("what it writes overlaps itself, or a part of another argument");
    }
    GW_RETURN_IF_ERROR(bound.Bind(call.schema, call.args, call.attrs));
    for (const size_t written : kernel_.writes) {
      if (written < bound.args.size()) continue;
      return InvalidArgument("KernelOptions::writes names argument ", written,
                             ", and the call has ", bound.args.size(), " by position");
    }
    return absl::OkStatus();
  }

  absl::Status Try(Invocation& invocation, Values& results) const {
    BoundArguments bound;
    const RunningKernel running(kernel_);
    invocation.kernel_declined = WhyNotAsked(invocation, running, bound);
    if (!invocation.kernel_declined.ok()) return absl::OkStatus();
    if (invocation.Defer(invocation.at_hand() && kernel_.cost.quick())) return absl::OkStatus();
    OpCounters& counters = *invocation.call.counters;
    const uint64_t weight = invocation.TimingWeight(kernel_.cost, counters.native_calls);
    const std::optional<Stopwatch> stopwatch =
        weight != 0 ? Stopwatch() : std::optional<Stopwatch>();

    GW_RETURN_IF_ERROR(PrepareWrites(invocation));
    NativeCall call(invocation, bound);
    auto values = Guarded<absl::StatusOr<Values>>([&] { return kernel_.function(call); });
    absl::Status status = values.status();
    for (size_t i = 0; status.ok() && i < values->size(); ++i)
      results.push_back(std::move((*values)[i]));
    if (invocation.device.is_added()) [[unlikely]] {
      if (absl::Status recorded = call.RecordWork(results); !recorded.ok()) status = recorded;
    }
    if (status.ok() && invocation.call.schema != nullptr)
      status = invocation.call.schema->CheckResults(results);
    for (Value& result : results) status.Update(call.Adopt(result));
    if (status.ok() && !kernel_.is_builtin && invocation.call.schema != nullptr)
      status = ConformResults(invocation, results);

    const uint64_t ns = stopwatch ? stopwatch->ElapsedNs() : 0;
    if (stopwatch && invocation.at_hand()) kernel_.cost.Note(ns);
    if (call.IsDeclining(status)) return invocation.kernel_declined = status;
    counters.native_calls.Add();
    invocation.counted = true;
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

Handler::Pointer KernelAlone(const NativeKernel& kernel) {
  return WithKernel(kernel, Refusal([](const Invocation& each) { return each.kernel_declined; }));
}

}  // namespace gangway::internal

const gangway::Value& gangway::KernelCall::operator[](std::string_view wanted) const {
  static const Value& none = *new Value();
  for (size_t i = 0; i < args().size(); ++i) {
    if (name(i) == wanted) return args()[i];
  }
  for (const Attr& attr : attrs()) {
    if (attr.name == wanted) return attr.value;
  }
  return none;
}
