#include "bridge/internal/front_end.h"

#include "bridge/src/dispatch/dispatch.h"
#include "bridge/src/handlers/convert.h"
#include "bridge/src/handlers/eager.h"
#include "bridge/src/handlers/writes.h"
#include "bridge/src/legacy/copy_on_write.h"

namespace gangway {

bool FrontEnd::IsPure(std::string_view op) const {
  const internal::Op* known = core_.ops.FindKnown(op);
  const internal::Chains* chains = known != nullptr ? known->chains.load() : nullptr;
  return chains != nullptr && !chains->may_write &&
         (chains->legacy == nullptr || (chains->legacy->flags & GW_OP_STATEFUL) == 0);
}

absl::StatusOr<FrontEnd::Effects> FrontEnd::EffectsOf(std::string_view op,
                                                      absl::Span<const Value> args,
                                                      absl::Span<const Attr> attrs) const {
  const CallOptions options;
  internal::Call call = {args, attrs, &options};
  const auto resolve = [&]() -> absl::Status {
    GW_RETURN_IF_ERROR(core_.CheckProcess());
    GW_RETURN_IF_ERROR(internal::CheckNames(attrs));
    GW_ASSIGN_OR_RETURN(const internal::Op* found, core_.ops.Find(op));
    return internal::Resolve(core_, *found, call).status();
  };
  if (const absl::Status status = resolve(); !status.ok()) return internal::Annotate(status, op);
  Effects effects = {.stateful = call.Is(GW_OP_STATEFUL),
                     .aliases = call.Is(GW_OP_VIEW),
                     .blocks = call.Is(GW_OP_BLOCKS)};
  for (size_t i = 0; call.writes() && i < args.size() + attrs.size(); ++i)
    effects.written.push_back(call.Writes(i));
  return effects;
}

absl::StatusOr<std::vector<int>> FrontEnd::TensorDepthsOfResults(std::string_view op) const {
  GW_RETURN_IF_ERROR(core_.CheckProcess());
  GW_ASSIGN_OR_RETURN(const internal::Op* found, core_.ops.Find(op));
  const internal::LegacyOp* legacy = found->chains.load()->legacy;
  std::vector<int> depths;
  if (legacy == nullptr || !legacy->schema) return depths;
  for (const internal::Parameter& result : *legacy->schema->results())
    depths.push_back(result.kind != GW_VALUE_TENSOR ? 0 : (result.Is(GW_PARAMETER_LIST) ? 2 : 1));
  return depths;
}

bool FrontEnd::IsIdle(const TensorHandle& tensor) { return tensor.state().Allows(Access::kWrite); }

Async<AnyTensor> FrontEnd::When(const TensorHandle& tensor, Access access) {
  return tensor.When(internal::Trusted(), access);
}

std::optional<AnyTensor> FrontEnd::Latest(const TensorHandle& tensor) {
  return tensor.state().Latest();
}

bool FrontEnd::IsReadOnly(const AnyTensor& tensor) { return tensor.box().traits().read_only; }

const DenseTensor* FrontEnd::KnownMemory(const AnyTensor& tensor) { return tensor.box().memory(); }

std::optional<Device> FrontEnd::WhereWritable(const TensorHandle& tensor) {
  const std::optional<AnyTensor> value = tensor.state().Latest();
  if (!value) return std::nullopt;
  // Gangway cannot tell who holds the tensors that an opaque value is made of.
  const internal::LegacyValue* legacy = internal::AsLegacy(*value);
  const bool held = legacy != nullptr && (legacy->user_held() || legacy->has_parts());
  return held || internal::IsWritableOutside(*value) ? std::optional(value->device())
                                                     : std::nullopt;
}

bool FrontEnd::InsideOp() { return internal::RunningTask::Any(); }

void* FrontEnd::CopyOnWriteHandle(const AnyTensor& tensor) {
  const internal::LegacyValue* legacy = internal::AsLegacy(tensor);
  if (legacy == nullptr || !legacy->user_held()) return nullptr;
  const absl::StatusOr<AnyTensor> now = internal::Refresh(tensor);
  return now.ok() && now->box().traits().read_only ? legacy->handle() : nullptr;
}

bool FrontEnd::MayBeHeld(const TensorHandle& tensor) {
  const std::optional<AnyTensor> latest = Latest(tensor);
  const DenseTensor* memory = latest ? latest->box().memory() : nullptr;
  return memory != nullptr && !memory->read_only() && memory->buffer()->allocation()->frozen() &&
         !memory->buffer()->allocation()->exposed();
}

absl::Status FrontEnd::MoveIfHeld(const TensorHandle& tensor) const {
  if (!core_.policy.allow_copies) return absl::OkStatus();
  return internal::WithTensor(core_, tensor, Access::kWrite, [&](const AnyTensor& value) {
    if (!MayBeHeld(tensor)) return absl::OkStatus();
    const Ref<Buffer>& buffer = value.box().memory()->buffer();
    if (!internal::StillHeld(core_, *buffer)) return absl::OkStatus();
    return internal::MoveToPrivateCopy(core_, {}, nullptr, buffer, buffer->size(),
                                       CopyReason::kStillHeld);
  });
}

void FrontEnd::NoteUnheard(const absl::Status& error, std::string_view op) const {
  core_.scheduler->NoteFailure(error, std::string(op));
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

void FrontEnd::RunAsWriter(absl::FunctionRef<void()> write) const {
  const internal::WriterScope writer(core_.rows.copy_on_write, core_.policy.allow_copies, nullptr);
  write();
}

}  // namespace gangway
