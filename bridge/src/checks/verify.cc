// The kernel runs first, on copies, so nothing that it does can reach the program. The legacy op
// then runs on the caller's own tensors.
#include "verify.h"

#include <map>

#include "bridge/src/handlers/signature.h"
#include "bridge/src/handlers/writes.h"
#include "outcome.h"
#include "placement.h"
#include "random_state.h"

namespace gangway::internal {
namespace {

// Whether a dense copy of it would look the same to a kernel.
bool HasDenseTwin(const Invocation& invocation, const AnyTensor& tensor) {
  const LegacyValue* legacy = AsLegacy(tensor);
  return IsDense(tensor.dtype()) && !UserMemory::IsUsers(tensor) &&
         tensor.device() == invocation.device &&
         (legacy == nullptr || !(legacy->lazy() || legacy->requires_grad()));
}

// A call's arguments, with copies for its tensors.
class Copies {
 public:
  explicit Copies(Invocation& invocation)
      : args(invocation.call.args.begin(), invocation.call.args.end()),
        attrs(invocation.call.attrs.begin(), invocation.call.attrs.end()),
        invocation_(invocation),
        observer_(invocation.services, *invocation.call.options) {}

  // Fails if the op writes a tensor that cannot be copied. Any other such tensor is left as it is.
  absl::Status Make() {
    std::vector<const HandleState*> handles;
    std::vector<DenseTensor> originals;
    for (Operand& operand : invocation_.operands) {
      const AnyTensor& tensor = operand.tensor;
      if (&invocation_.TwinOf(operand) != &operand) continue;
      if (HasDenseTwin(invocation_, tensor)) {
        GW_ASSIGN_OR_RETURN(DenseTensor dense, observer_.Dense(tensor));
        originals.push_back(std::move(dense));
        handles.push_back(operand.handle);
      } else if (operand.written) {
        GW_ASSIGN_OR_RETURN(
            copies_[operand.handle],
            observer_.Convert(tensor, tensor.type(), tensor.device(), CopyPolicy::kAlways));
      }
    }
    GW_RETURN_IF_ERROR(CopyDense(handles, originals));
    const auto replace = [&](TensorHandle& handle) {
      if (const auto copy = copies_.find(&handle.state()); copy != copies_.end())
        handle = copy->second;
    };
    for (Value& each : args) ForEachTensor(each, replace);
    for (Attr& each : attrs) ForEachTensor(each.value, replace);
    return absl::OkStatus();
  }

  std::vector<Value> args;
  std::vector<Attr> attrs;

 private:
  absl::Status CopyDense(absl::Span<const HandleState* const> handles,
                         absl::Span<const DenseTensor> originals) {
    const ConversionContext context =
        invocation_.services.Context(*invocation_.call.options, invocation_.device);
    const Placement placement(originals);
    std::vector<Ref<Buffer>> storages;
    for (const size_t size : placement.storage_sizes) {
      GW_ASSIGN_OR_RETURN(const DenseTensor bytes,
                          context.Allocate(DType::kUInt8, {static_cast<int64_t>(size)}));
      storages.push_back(bytes.buffer());
    }
    for (size_t i = 0; i < originals.size(); ++i) {
      const DenseTensor& original = originals[i];
      const auto [storage, offset] = placement.places[i];
      GW_ASSIGN_OR_RETURN(DenseTensor copy, DenseTensor::Create(storages[storage], original.dtype(),
                                                                original.layout(), offset));
      GW_ASSIGN_OR_RETURN(const DenseTensor from, BytesOf(original));
      GW_ASSIGN_OR_RETURN(const DenseTensor to, BytesOf(copy));
      GW_RETURN_IF_ERROR(CopyInto(invocation_.services, context, from, to));
      GW_ASSIGN_OR_RETURN(copies_[handles[i]], OnDevice(std::move(copy), invocation_.device));
    }
    return absl::OkStatus();
  }

  // From its first element to its last.
  static absl::StatusOr<DenseTensor> BytesOf(const DenseTensor& tensor) {
    const auto [begin, end] = OffsetsOf(tensor);
    return DenseTensor::Create(tensor.buffer(), DType::kUInt8,
                               *Layout::Compact({static_cast<int64_t>(end - begin)}), begin);
  }

  Invocation& invocation_;
  const Observer observer_;
  std::map<const HandleState*, TensorHandle> copies_;
};

using Finding = absl::StatusOr<std::optional<Report::Mismatch>>;

class VerifyHandler final : public Handler {
 public:
  VerifyHandler(const NativeKernel& kernel, Pointer reference, const Pointer& next)
      : kernel_(KernelAlone(kernel)),
        reference_(std::move(reference)),
        unverified_(WithKernel(kernel, next)),
        next_(next) {}

  absl::Status Run(Invocation& invocation, Values& results) const override {
    const Call& call = invocation.call;
    if (call.lacks_args || !RandomState::IsKnown(call))
      return unverified_->Run(invocation, results);
    if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
    Copies copies(invocation);
    const RandomState random(invocation);
    const absl::StatusOr<RandomState::States> seeds = random.Get();
    if (!seeds.ok() || !copies.Make().ok()) return unverified_->Run(invocation, results);
    const std::string signature = SignatureOf(invocation);

    Call on_copies = call;
    on_copies.args = copies.args;
    on_copies.attrs = copies.attrs;
    on_copies.destinations = nullptr;
    Values native;
    const Stopwatch stopwatch;
    absl::Status native_status = invocation.RunInstead(on_copies, *kernel_, native);
    const uint64_t native_ns = stopwatch.ElapsedNs();
    invocation.SetWriting(false);
    GW_RETURN_IF_ERROR(random.Set(*seeds));
    if (!invocation.kernel_declined.ok()) {
      auto written = Guarded<Finding>([&] { return Check(invocation, {}, on_copies, {}); });
      if (written.ok() && *written) {
        (*written)->message = Cat("it declined after a write: ", (*written)->message);
        Record(invocation, signature, *std::move(written));
      }
      return next_->Run(invocation, results);
    }
    if (absl::IsCancelled(native_status)) return native_status;

    Call legacy = call;
    CallOptions options = *call.options;
    options.copy = CopyPolicy::kIfNeeded;  // The program would not have made these.
    legacy.options = &options;
    legacy.counters = &uncounted_;
    legacy.wants_results = true;
    absl::Status status = invocation.RunInstead(legacy, *reference_, results);
    invocation.fell_back = false;
    invocation.counted = true;
    invocation.own_ns = native_ns;
    auto mismatch = Guarded<Finding>([&] {
      return native_status.ok() && status.ok() ? Check(invocation, results, on_copies, native)
                                               : CheckErrors(status, native_status);
    });
    // Otherwise the report shows that it was not verified.
    if (mismatch.ok()) Record(invocation, signature, *std::move(mismatch));
    return status;
  }

 private:
  static void Record(const Invocation& invocation, const std::string& signature,
                     std::optional<Report::Mismatch> mismatch) {
    invocation.call.counters->verified_calls.Add();
    if (!mismatch) return;
    mismatch->op = invocation.call.name;
    mismatch->signature = signature;
    invocation.services.host.ledger->RecordMismatch(*std::move(mismatch));
  }

  static Finding Check(const Invocation& invocation, const Values& results, const Call& on_copies,
                       const Values& native) {
    const Call& call = invocation.call;
    Observer observer(invocation.services, *call.options);
    GW_ASSIGN_OR_RETURN(const Outcome expected, observer.Observe(call, results));
    GW_ASSIGN_OR_RETURN(const Outcome actual, observer.Observe(on_copies, native));
    // Nobody can tell whether an immutable value is an alias.
    return Compare(
        expected, actual, invocation.services.tolerances,
        {.values = !call.Is(GW_OP_UNINITIALISED), .aliasing = !call.legacy->plugin().immutable()});
  }

  static Finding CheckErrors(const absl::Status& legacy, const absl::Status& native) {
    if (!legacy.ok() && !native.ok()) return std::nullopt;
    std::string_view why = MessageOf(legacy.ok() ? native : legacy);
    why = why.substr(0, why.find('\n'));
    return Report::Mismatch{
        .kind = "error",
        .message = legacy.ok() ? Cat("the kernel failed: ", why)
                               : Cat("the kernel took what the framework refuses: ", why)};
  }

  const Pointer kernel_;
  const Pointer reference_;
  const Pointer unverified_;
  const Pointer next_;
  mutable OpCounters uncounted_;
};

}  // namespace

Handler::Pointer Verified(const NativeKernel& kernel, Handler::Pointer reference,
                          const Handler::Pointer& next) {
  return std::make_unique<VerifyHandler>(kernel, std::move(reference), next);
}

}  // namespace gangway::internal
