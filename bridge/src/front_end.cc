#include "gangway/internal/front_end.h"

#include "absl/cleanup/cleanup.h"
#include "copy_on_write.h"
#include "eager.h"
#include "invocation.h"

namespace gangway {

absl::StatusOr<FrontEnd::Effects> FrontEnd::EffectsOf(std::string_view op,
                                                      absl::Span<const Value> args,
                                                      absl::Span<const Attr> attrs) const {
  const CallOptions options;
  internal::Call call(args, attrs, options, {});
  GW_RETURN_IF_ERROR(internal::Annotate(internal::Resolve(core_, op, call), op));
  const uint32_t flags = call.legacy != nullptr ? call.legacy->flags : 0;
  return Effects{.stateful = call.stateful(),
                 .aliases = (flags & GW_OP_VIEW) != 0,
                 .blocks = (flags & GW_OP_BLOCKS) != 0,
                 .written = decltype(Effects::written)(call.effects.begin(), call.effects.end())};
}

std::optional<Device> FrontEnd::WhereWritable(const TensorHandle& tensor) {
  const std::optional<AnyTensor> value = tensor.state().Latest();
  if (!value) return std::nullopt;
  // Gangway cannot tell who holds the tensors that an opaque value is made of.
  const internal::LegacyValue* legacy = internal::AsLegacy(*value);
  const bool held = legacy != nullptr && (legacy->is_volatile() || legacy->has_parts());
  return held || internal::IsWritableOutside(*value) ? std::optional(value->device())
                                                     : std::nullopt;
}

bool FrontEnd::InsideOp() { return internal::RunningTask::Any(); }

void* FrontEnd::CopyOnWriteHandle(const AnyTensor& tensor) {
  const internal::LegacyValue* legacy = internal::AsLegacy(tensor);
  if (legacy == nullptr || !legacy->is_volatile()) return nullptr;
  const absl::StatusOr<AnyTensor> now = internal::Refresh(tensor);
  return now.ok() && now->box().traits().read_only ? legacy->handle() : nullptr;
}

void FrontEnd::NoteUnheard(const absl::Status& error, std::string_view op) const {
  core_.scheduler->NoteRefusal(error, std::string(op)).IgnoreError();
}

absl::StatusOr<Plan> FrontEnd::Explain(const AnyTensor& tensor, TensorType to,
                                       const CallOptions& options) const {
  GW_ASSIGN_OR_RETURN(const AnyTensor now, internal::Refresh(tensor));
  GW_ASSIGN_OR_RETURN(const auto request, internal::RequestFor(core_, now, to, options));
  return core_.router().Explain(now, request);
}

absl::Status FrontEnd::RecordCopy(CopyReason reason, size_t bytes) const {
  GW_RETURN_IF_ERROR(core_.CheckProcess());
  if (!core_.policy.allow_copies) {
    return internal::FailedPrecondition("it would copy ", bytes, " bytes (", Name(reason),
                                        "), and this runtime forbids copies");
  }
  core_.rows.front_end_copy.RecordCopy(reason, bytes, nullptr);
  return absl::OkStatus();
}

absl::Status FrontEnd::RunAsFallback(std::string_view op, absl::FunctionRef<void()> run) const {
  GW_RETURN_IF_ERROR(core_.CheckProcess());
  if (core_.policy.fallback_ops && !core_.policy.fallback_ops->contains(op)) {
    return internal::FailedPrecondition(
        op, ": the policy forbids its fallback. Add a kernel, or add it to Policy::fallback_ops.");
  }
  internal::OpCounters& counters = core_.host.ledger->Op(op);
  const internal::TraceSpan span(core_.tracer.get(), internal::TraceCategory::kOp, op);
  const absl::Cleanup count = [&counters, stopwatch = internal::Stopwatch()] {
    counters.fallback_calls.Add();
    counters.fallback_ns.Add(stopwatch.ElapsedNs());
  };
  const internal::WriterScope writer(core_.rows.copy_on_write, core_.policy.allow_copies,
                                     &counters);
  run();
  return absl::OkStatus();
}

void FrontEnd::RunAsWriter(absl::FunctionRef<void()> write) const {
  const internal::WriterScope writer(core_.rows.copy_on_write, core_.policy.allow_copies, nullptr);
  write();
}

}  // namespace gangway
