#include "invocation.h"

#include <algorithm>

#include "convert.h"
#include "eager.h"

namespace gangway::internal {
namespace {

// Whether nothing but a write that Gangway sees can make another form of the tensor stale.
bool MayCache(const AnyTensor& tensor, bool copied) {
  const LegacyValue* legacy = AsLegacy(tensor);
  if (legacy != nullptr && legacy->is_volatile()) return false;
  if (tensor.dtype() == DType::kString)
    return legacy != nullptr || tensor.As<StringHostTensor>() != nullptr;
  const DenseTensor* memory = tensor.box().memory();
  return memory != nullptr && !(copied && memory->buffer()->allocation()->exposed());
}

}  // namespace

absl::StatusOr<Values> Invocation::Run() {
  if (job != nullptr) job->Spare(true);
  // An input's error already names the op that it came from.
  GW_RETURN_IF_ERROR(ReadOperands());
  absl::StatusOr<Values> values = core.tracer ? DispatchTraced() : Dispatch();
  if (deferred_) return values;
  if (values.ok() && !call.effects.empty() && !call.options->intercepted) CountWrites();
  if (call.options->eager && core.gpu() != nullptr) {
    if (absl::Status handed = HandBackOperands(); values.ok() && !handed.ok()) values = handed;
  }
  if (values.ok()) return values;
  if (job != nullptr) job->Spare(!writing_);
  return Blame(values.status());
}

std::optional<absl::StatusOr<Values>> Invocation::RunIfQuick() {
  only_if_quick_ = true;
  absl::StatusOr<Values> values = Run();
  if (deferred_) return std::nullopt;
  return values;
}

absl::Status Invocation::ReadOperands() {
  absl::Status status;
  call.ForEachTensor([&](const TensorHandle& handle, size_t argument) {
    if (!status.ok()) return;
    absl::StatusOr<AnyTensor> value =
        handle.state().Get(job != nullptr ? job->number() : HandleState::kNow);
    if (value.ok() && AsLegacy(*value) != nullptr) value = Refresh(*std::move(value));
    if (!value.ok()) return status.Update(value.status());
    // What an op does to an immutable runtime's strings and resources is not a write to memory.
    const LegacyValue* legacy =
        call.Writes(argument) && !IsDense(value->dtype()) ? AsLegacy(*value) : nullptr;
    const bool written = call.Writes(argument) && value->dtype() != DType::kString &&
                         (legacy == nullptr || !legacy->plugin().immutable());
    size_t& first = positions_.try_emplace(&handle.state(), operands.size()).first->second;
    if (written && first != operands.size() && !operands[first].written) first = operands.size();
    operands.emplace_back(handle.state(), argument, *std::move(value), written);
  });
  return status;
}

Operand* Invocation::Find(const HandleState* handle) {
  const auto found = positions_.find(handle);
  return found != positions_.end() ? &operands[found->second] : nullptr;
}

absl::Status Invocation::NoteWrite(const Operand& operand) const {
  const LegacyValue* legacy = AsLegacy(operand.tensor);
  if (legacy == nullptr) return absl::OkStatus();
  const bool own_op = call.legacy != nullptr && call.legacy->plugin == &legacy->plugin();
  return legacy->NoteWrite(own_op ? call.thread_state : nullptr);
}

// In the other tensors of that memory which a framework's users hold. An operand's own framework
// has made the write, or been told of it.
void Invocation::CountWrites() const {
  for (const Operand& operand : operands) {
    if (!operand.target || !writing_) continue;
    WriteCounters& counters = operand.target->buffer()->write_counters();
    if (counters.empty()) continue;
    const LegacyValue* legacy = AsLegacy(operand.tensor);
    const auto [begin, end] = OffsetsOf(*operand.target);
    counters.NoteWrite(
        begin, end,
        legacy != nullptr && legacy->is_volatile() ? legacy->write_counter().get() : nullptr);
  }
}

absl::Status Invocation::HandBackOperands() const {
  HandBack hand_back(Context(device));
  for (const Operand& operand : operands) GW_RETURN_IF_ERROR(hand_back.Add(operand.tensor));
  return hand_back.Finish();
}

Device Invocation::ChooseDevice() const {
  if (call.options->device) return *call.options->device;
  for (const Operand& operand : operands) {
    if (operand.written) return operand.tensor.device();
  }
  for (const Operand& operand : operands) {
    if (operand.tensor.device().is_gpu()) return operand.tensor.device();
  }
  for (size_t i = 0; i < call.args.size() + call.attrs.size(); ++i) {
    if (const auto* named = call.argument(i).As<Device>(); named != nullptr && named->is_gpu())
      return *named;
  }
  return Device::Cpu();
}

absl::StatusOr<Values> Invocation::Dispatch() {
  device = ChooseDevice();
  GW_RETURN_IF_ERROR(core.host.devices->Check(device));
  const NativeKernel* kernel = call.kernels[device.is_gpu()];
  absl::Status why_declined;
  if (kernel != nullptr) {
    bool declined = false;
    absl::StatusOr<Values> values = RunNative(*this, *kernel, declined);
    if (!declined) return values;
    why_declined = std::move(values).status();
    writing_ = false;
  }
  fell_back_ = call.legacy != nullptr && call.legacy->allowed;
  if (fell_back_) return RunFallback(*this, *call.legacy, kernel != nullptr);

  std::string cause = absl::StrCat("it has no native kernel for ", device);
  if (kernel != nullptr) cause = "its native kernel declined it";
  if (!why_declined.message().empty()) absl::StrAppend(&cause, " (", why_declined.message(), ")");
  if (call.legacy == nullptr)
    return Annotate(core.ops.ExplainMissing(call.op->key), cause, ", and it cannot fall back");
  return FailedPrecondition(
      cause,
      ", and the policy forbids its fallback. Add a kernel, or add it to Policy::fallback_ops.");
}

[[gnu::cold, gnu::noinline]] absl::StatusOr<Values> Invocation::DispatchTraced() {
  TraceSpan span(core.tracer.get(), TraceCategory::kOp, call.op->key);
  absl::StatusOr<Values> values = Dispatch();
  if (!span.recording()) return values;
  if (deferred_) {
    span.Discard();
    return values;
  }
  span.Note("kernel", fell_back_ ? "fallback" : "native");
  span.Note("device", device.ToString());
  if (call.location.line() != 0)
    span.Note("issued_at", absl::StrCat(call.location.file_name(), ":", call.location.line()));
  if (!values.ok()) span.Note("error", values.status().message());
  return values;
}

absl::Status Invocation::Blame(const absl::Status& status) const {
  if (status.ok()) return status;
  constexpr size_t kShown = 4;
  std::string text = call.op->key + "(";
  for (size_t i = 0; i < std::min(operands.size(), kShown); ++i) {
    absl::StrAppend(&text, i != 0 ? ", " : "", operands[i].tensor.Describe());
  }
  text += operands.size() > kShown ? ", ...)" : ")";
  return Annotate(status, IssuedAt(text, call.location));
}

bool Invocation::OperandsAtHand() const {
  size_t host_bytes = 0;
  for (const Operand& operand : operands) {
    const AnyTensor& tensor = operand.tensor;
    if (tensor.device() != device) return false;
    const DenseTensor* memory = tensor.box().memory();
    if (device.is_gpu()) {
      if (memory == nullptr) return false;
    } else if (memory != nullptr) {
      if (memory->buffer()->memory_kind() != MemoryKind::kPageable) return false;
      host_bytes += std::min(memory->size_bytes(), kSmallBytes + 1);
    } else {
      // Strings and opaque values may be of any size, and another type's conversion may be slow.
      if (!IsDense(tensor.dtype()) || AsLegacy(tensor) == nullptr) return false;
      host_bytes += std::min(tensor.size_bytes(), kSmallBytes + 1);
    }
  }
  return host_bytes <= kSmallBytes;
}

size_t Invocation::OperandBytes() const {
  size_t bytes = 0;
  for (const Operand& operand : operands) bytes += operand.tensor.size_bytes();
  return bytes;
}

Router::Request Invocation::Request(TensorType type, Device on) const {
  const CopyPolicy copy =
      core.AllowsCopies(*call.options) ? CopyPolicy::kIfNeeded : CopyPolicy::kNever;
  return {.to = type, .device = on, .copy = copy, .op = &call.op->counters, .awaited = true};
}

absl::Status Invocation::Load(Operand& operand, const Router::Request& request) {
  const auto fits = [&](const AnyTensor& form) {
    return form.type() == request.to && form.device() == request.device;
  };
  const auto give = [&](AnyTensor form, bool copied, Operand::Origin origin) {
    operand.form = std::move(form);
    operand.copied = copied;
    operand.origin = origin;
    return absl::OkStatus();
  };
  if (operand.form && fits(*operand.form)) return absl::OkStatus();
  if (const Operand& twin = *Find(operand.handle); twin.form && fits(*twin.form))
    return give(*twin.form, twin.copied, twin.origin);
  // Another runtime's instance of a plugin has the same type, but its handles are not ours.
  const auto ours = [&](const AnyTensor& form) {
    const LegacyValue* legacy = AsLegacy(form);
    return legacy == nullptr || legacy->plugin().host().ledger == core.host.ledger;
  };
  AnyTensor source = operand.tensor;
  if (fits(source) && ours(source)) return give(std::move(source), false, Operand::Origin::kOwn);
  std::optional<HandleState::Form> cached = operand.handle->FindForm(request.to, *request.device);
  if (cached && ours(cached->tensor) && MayCache(source, cached->copied) &&
      request.copy != (cached->copied ? CopyPolicy::kNever : CopyPolicy::kAlways)) {
    return give(std::move(cached->tensor), cached->copied, Operand::Origin::kCache);
  }
  GW_ASSIGN_OR_RETURN(Router::Converted converted,
                      Convert(core, std::move(source), request, *call.options).Await());
  return give(std::move(converted.tensor), converted.copied, Operand::Origin::kConverted);
}

absl::StatusOr<AnyTensor> Invocation::KeepCopy(Operand& operand, AnyTensor result) {
  if (operand.origin != Operand::Origin::kCache) {
    for (Operand& twin : operands) {
      if (twin.handle == operand.handle) twin.origin = Operand::Origin::kOwn;
    }
    return result;
  }
  // Other ops may be reading a cached copy, and nothing would order a write to it after them.
  Router::Request request = Request(result.type(), result.device());
  request.copy = CopyPolicy::kAlways;
  GW_ASSIGN_OR_RETURN(Router::Converted copy,
                      core.router().Convert(std::move(result), request, *call.options).Await());
  return std::move(copy.tensor);
}

absl::Status DetachedView(const Operand& operand) {
  if (operand.form->device() != operand.tensor.device()) {
    return FailedPrecondition(
        "it would alias ", operand.tensor.Describe(), " from ", operand.form->device(),
        ", and a tensor never changes device. Convert it first, or use gangway/views.h.");
  }
  return FailedPrecondition("a view must alias its base, but ", operand.tensor.Describe(),
                            " has to be copied for ", operand.form->type().name(),
                            ". Make a compact copy first, or use gangway/views.h.");
}

void Invocation::UpdateCaches() {
  for (Operand& operand : operands) {
    if (operand.origin != Operand::Origin::kConverted || Find(operand.handle)->written ||
        !MayCache(operand.tensor, operand.copied))
      continue;
    const DenseTensor* memory = operand.tensor.box().memory();
    operand.handle->AddForm({*operand.form, operand.copied},
                            memory != nullptr ? memory->buffer() : nullptr);
  }
  for (const Operand& operand : operands) {
    if (operand.target) operand.target->buffer()->form_holders().DropAll();
  }
}

}  // namespace gangway::internal
