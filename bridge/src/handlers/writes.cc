#include "writes.h"

#include "bridge/src/legacy/lender.h"
#include "host_runtime/internal/kernels/copy_plan.h"

namespace gangway::internal {
namespace {

[[gnu::cold, gnu::noinline]] absl::Status CannotWrite(const Operand& operand,
                                                      std::string_view why) {
  return FailedPrecondition("cannot write ", operand.tensor.Describe(), ": ", why);
}

absl::Status FindTarget(Operand& operand) {
  if (LegacyValue* legacy = AsLegacy(operand.tensor)) {
    if (legacy->plugin().immutable()) {
      return CannotWrite(
          operand, Cat("it is read-only, because it belongs to ", operand.tensor.type().name(),
                       ", whose values never change. Write to a copy (CopyPolicy::kAlways)."));
    }
    if (!IsDense(legacy->dtype())) return absl::OkStatus();  // see CheckParts
    GW_RETURN_IF_ERROR(legacy->FindMemory().status());
  }
  const absl::Span<const DenseTensor> targets = operand.targets();
  if (targets.empty()) {
    return CannotWrite(operand, Cat("ops cannot write a ", operand.tensor.type().name(),
                                    " tensor. Convert it to a dense one first, or have its type "
                                    "give its buffers."));
  }
  for (const DenseTensor& target : targets) {
    if (target.read_only())
      return CannotWrite(operand, "it is read-only. Write to a copy (CopyPolicy::kAlways).");
  }
  return absl::OkStatus();
}

// An op on an opaque value may write any of its parts, and those cannot move.
[[gnu::noinline]] absl::Status CheckParts(Services& services, const Operand& operand) {
  GW_ASSIGN_OR_RETURN(const auto parts, AsLegacy(operand.tensor)->Parts());
  for (const Ref<LegacyValue>& part : parts) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
    if (memory->size_bytes() == 0) continue;
    if (memory->read_only()) {
      return CannotWrite(operand, "it is made of read-only memory. Write to a clone of it.");
    }
    services.host.exposed->Add(memory->buffer());
    if (StillHeld(services, *memory->buffer())) {
      return CannotWrite(operand,
                         "an immutable runtime still holds bytes that it is made of. Drop that "
                         "runtime's value first, or write to a clone.");
    }
  }
  return absl::OkStatus();
}

absl::Status MoveHeld(Invocation& invocation, const Operand& operand, const Ref<Buffer>& buffer) {
  if (buffer->allocation()->exposed()) {
    return CannotWrite(
        operand,
        "an immutable runtime still holds its bytes, and they cannot move because someone "
        "outside Gangway shares them. Drop that runtime's value first, or give it a copy.");
  }
  if (!invocation.services.AllowsCopies(*invocation.call.options)) {
    return CannotWrite(operand,
                       "an immutable runtime still holds its bytes (still-held). Allow a copy "
                       "(CopyPolicy::kIfNeeded) or drop that runtime's value first.");
  }
  return MoveToPrivateCopy(invocation.services, *invocation.call.options, invocation.call.counters,
                           buffer, buffer->size(), CopyReason::kStillHeld);
}

// Gives each written operand that an immutable value is made of memory of its own.
[[gnu::noinline]] absl::Status MoveHeldOperands(Invocation& invocation) {
  for (const Operand& operand : invocation.operands) {
    if (operand.written && operand.targets().empty())
      GW_RETURN_IF_ERROR(CheckParts(invocation.services, operand));
  }
  bool moved = false;
  for (const Operand& operand : invocation.operands) {
    for (const DenseTensor& target : operand.targets()) {
      if (!StillHeld(invocation.services, *target.buffer())) continue;
      GW_RETURN_IF_ERROR(MoveHeld(invocation, operand, target.buffer()));
      moved = true;
    }
  }
  if (!moved) return absl::OkStatus();
  for (Operand& operand : invocation.operands) {
    GW_ASSIGN_OR_RETURN(operand.tensor, Refresh(operand.tensor));
  }
  return absl::OkStatus();
}

}  // namespace

[[gnu::noinline]] bool StillHeld(Services& services, const Buffer& buffer) {
  const Allocation& allocation = *buffer.allocation();
  const auto lent_under_another_name = [&](const LoadedPlugin& loaded) {
    return loaded.plugin->immutable() && loaded.plugin->lender().Holds(RangeOf(allocation));
  };
  const auto held = [&] {
    if (buffer.device().is_gpu() && (allocation.frozen() || allocation.exposed()))
      services.FlushLoans();
    if (allocation.frozen()) return allocation.size() != 0;
    return allocation.exposed() && services.plugins.FindIf(lent_under_another_name) != nullptr;
  };
  buffer.state().conversion_holders.NoteWrite();
  if (!held()) return false;
  if (!allocation.exposed()) return true;
  for (const Ref<Buffer>& other : services.host.exposed->Overlapping(RangeOf(allocation)))
    other->state().conversion_holders.DropAll();
  return held();
}

absl::Status MoveToPrivateCopy(Services& services, const CallOptions& options, OpCounters* op,
                               const Ref<Buffer>& buffer, size_t size, CopyReason reason) {
  const ConversionContext context = services.Context(options, buffer->device(), op);
  GW_RETURN_IF_ERROR(services.host.devices->Check(buffer->device()));
  const int64_t room = static_cast<int64_t>(size);
  // The host may be addressing pinned or managed memory, so the copy must be of the same kind.
  absl::StatusOr<DenseTensor> copy = [&]() -> absl::StatusOr<DenseTensor> {
    if (buffer->memory_kind() != MemoryKind::kManaged)
      return context.Allocate(DType::kUInt8, {room});
    GW_ASSIGN_OR_RETURN(
        Ref<Allocator> managed,
        services.host.devices->BackendOf(buffer->device())->ManagedAllocator(buffer->device()));
    return DenseTensor::Allocate(DType::kUInt8, {room}, std::move(managed));
  }();
  GW_RETURN_IF_ERROR(copy.status());
  const Layout bytes = *Layout::Compact({static_cast<int64_t>(buffer->size())});
  GW_ASSIGN_OR_RETURN(const DenseTensor from, DenseTensor::Create(buffer, DType::kUInt8, bytes));
  GW_ASSIGN_OR_RETURN(const DenseTensor to,
                      DenseTensor::Create(copy->buffer(), DType::kUInt8, bytes));
  GW_RETURN_IF_ERROR(CopyInto(services, context, from, to));
  services.host.exposed->Move(*buffer, copy->buffer()->allocation());
  services.rows.private_copy.RecordCopy(reason, from.size_bytes(), op);
  return absl::OkStatus();
}

absl::Status PrepareWrites(Invocation& invocation) {
  if (!invocation.call.writes()) return absl::OkStatus();
  bool may_be_held = false;
  for (Operand& operand : invocation.operands) {
    // A conversion for a kernel that declined might be all that holds the bytes.
    if (operand.converted) operand.DropConversion();
    if (!operand.written) continue;
    GW_RETURN_IF_ERROR(FindTarget(operand));
    const DenseTensor* target = operand.target();
    // A copy that is cached for another operand would be stale afterwards, so must not be given.
    if (target != nullptr) target->buffer()->state().conversion_holders.NoteWrite();
    may_be_held |= target == nullptr || target->buffer()->allocation()->frozen() ||
                   target->buffer()->allocation()->exposed();
  }
  // An intercepted write is the framework's user's own.
  if (!may_be_held || invocation.call.options->intercepted) return absl::OkStatus();
  return MoveHeldOperands(invocation);
}

absl::Status CopyInto(Services& services, const ConversionContext& context, const DenseTensor& from,
                      const DenseTensor& to) {
  if (from.size_bytes() == 0) return absl::OkStatus();
  TraceSpan span(services.tracer.get(), TraceCategory::kCopy, "copy_in_place");
  if (span.recording()) span.Note("bytes", from.size_bytes());
  if (!context.device().is_host())
    return services.host.devices->BackendOf(context.device())->Copy(context, from, to);
  GW_RETURN_IF_ERROR(context.WaitOnHost(*from.buffer(), Access::kRead));
  GW_RETURN_IF_ERROR(context.WaitOnHost(*to.buffer(), Access::kWrite));
  const CopyPlan plan = CopyPlan::Between(from, to);
  plan.Run(services.router().environment().cpu, from.data(), const_cast<void*>(to.data()), 0,
           plan.count);
  return absl::OkStatus();
}

}  // namespace gangway::internal
