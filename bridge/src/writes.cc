#include "writes.h"

#include "host_runtime/src/copy_plan.h"
#include "lender.h"

namespace gangway::internal {
namespace {

absl::Status CannotWrite(const Operand& operand, std::string_view why) {
  return FailedPrecondition("cannot write ", operand.tensor.Describe(), ": ", why);
}

absl::Status FindTarget(Operand& operand) {
  const DenseTensor* memory = operand.tensor.box().memory();
  if (LegacyValue* legacy = AsLegacy(operand.tensor)) {
    if (legacy->plugin().immutable()) {
      return CannotWrite(
          operand,
          absl::StrCat("it is read-only, because it belongs to ", operand.tensor.type().name(),
                       ", whose values never change. Write to a copy (CopyPolicy::kAlways)."));
    }
    if (!IsDense(legacy->dtype())) return absl::OkStatus();  // see CheckParts
    GW_ASSIGN_OR_RETURN(memory, legacy->FindHome());
  }
  if (memory == nullptr) {
    return CannotWrite(operand, absl::StrCat("ops cannot write a ", operand.tensor.type().name(),
                                             " tensor. Convert it to a dense one first."));
  }
  if (memory->read_only())
    return CannotWrite(operand, "it is read-only. Write to a copy (CopyPolicy::kAlways).");
  operand.target = *memory;
  return absl::OkStatus();
}

// An op on an opaque value may write any of its parts, and those cannot move.
absl::Status CheckParts(Core& core, const Operand& operand) {
  GW_ASSIGN_OR_RETURN(const auto parts, AsLegacy(operand.tensor)->Parts());
  for (const Ref<LegacyValue>& part : parts) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindHome());
    if (memory->size_bytes() == 0) continue;
    if (memory->read_only()) {
      return CannotWrite(operand, "it is made of read-only memory. Write to a clone of it.");
    }
    core.host.exposed->Add(memory->buffer());
    if (StillHeld(core, *memory->buffer())) {
      return CannotWrite(operand,
                         "an immutable runtime still holds bytes that it is made of. Drop that "
                         "runtime's value first, or write to a clone.");
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool StillHeld(Core& core, const Buffer& buffer) {
  const Allocation& allocation = *buffer.allocation();
  const auto held = [&] {
    if (buffer.device().is_gpu() && (allocation.frozen() || allocation.exposed()))
      core.FlushLoans();
    if (allocation.frozen()) return allocation.size() != 0;
    // Exposed memory may also have been lent under another name.
    return allocation.exposed() &&
           std::ranges::any_of(core.ops.plugins(), [&](const Ref<Plugin>& plugin) {
             return plugin->lender().Holds(RangeOf(allocation));
           });
  };
  buffer.form_holders().DropAll();
  if (!held()) return false;
  if (!allocation.exposed()) return true;
  for (const Ref<Buffer>& other : core.host.exposed->Overlapping(RangeOf(allocation)))
    other->form_holders().DropAll();
  return held();
}

absl::Status MoveToPrivateCopy(Invocation& invocation, const Ref<Buffer>& buffer, size_t size,
                               CopyReason reason) {
  const ConversionContext context = invocation.Context(buffer->device());
  const int64_t room = static_cast<int64_t>(size);
  // The host may be addressing pinned or managed memory, so the copy must be of the same kind.
  absl::StatusOr<DenseTensor> copy = [&]() -> absl::StatusOr<DenseTensor> {
    if (buffer->memory_kind() != MemoryKind::kManaged)
      return context.Allocate(DType::kUInt8, {room});
    GW_ASSIGN_OR_RETURN(Ref<Allocator> managed,
                        invocation.core.gpu()->ManagedAllocator(buffer->device()));
    return DenseTensor::Allocate(DType::kUInt8, {room}, std::move(managed));
  }();
  GW_RETURN_IF_ERROR(copy.status());
  const Layout bytes = *Layout::Compact({static_cast<int64_t>(buffer->size())});
  GW_ASSIGN_OR_RETURN(const DenseTensor from, DenseTensor::Create(buffer, DType::kUInt8, bytes));
  GW_ASSIGN_OR_RETURN(const DenseTensor to,
                      DenseTensor::Create(copy->buffer(), DType::kUInt8, bytes));
  GW_RETURN_IF_ERROR(CopyInto(invocation.core, context, from, to));
  invocation.core.host.exposed->Move(*buffer, copy->buffer()->allocation());
  invocation.core.rows.private_copy.RecordCopy(reason, from.size_bytes(),
                                               &invocation.call.op->counters);
  return absl::OkStatus();
}

absl::Status PrepareWrites(Invocation& invocation) {
  if (invocation.call.effects.empty()) return absl::OkStatus();
  for (Operand& operand : invocation.operands) {
    if (operand.written) GW_RETURN_IF_ERROR(FindTarget(operand));
    // A form from before, made for a kernel that declined, might be all that holds the bytes.
    operand.form.reset();
    operand.origin = Operand::Origin::kOwn;
  }
  for (const Operand& operand : invocation.operands) {
    if (operand.written && !operand.target)
      GW_RETURN_IF_ERROR(CheckParts(invocation.core, operand));
  }
  bool moved = false;
  for (Operand& operand : invocation.operands) {
    if (!operand.target || !StillHeld(invocation.core, *operand.target->buffer())) continue;
    if (operand.target->buffer()->allocation()->exposed()) {
      return CannotWrite(
          operand,
          "an immutable runtime still holds its bytes, and they cannot move because someone "
          "outside Gangway shares them. Drop that runtime's value first, or give it a copy.");
    }
    if (!invocation.core.AllowsCopies(*invocation.call.options)) {
      return CannotWrite(operand,
                         "an immutable runtime still holds its bytes (still-held). Allow a copy "
                         "(CopyPolicy::kIfNeeded) or drop that runtime's value first.");
    }
    const Ref<Buffer>& buffer = operand.target->buffer();
    GW_RETURN_IF_ERROR(
        MoveToPrivateCopy(invocation, buffer, buffer->size(), CopyReason::kStillHeld));
    moved = true;
  }
  if (!moved) return absl::OkStatus();
  for (Operand& operand : invocation.operands) {
    GW_ASSIGN_OR_RETURN(operand.tensor, Refresh(operand.tensor));
  }
  return absl::OkStatus();
}

absl::Status CopyInto(Core& core, const ConversionContext& context, const DenseTensor& from,
                      const DenseTensor& to) {
  if (from.size_bytes() == 0) return absl::OkStatus();
  TraceSpan span(core.tracer.get(), TraceCategory::kCopy, "copy_in_place");
  if (span.recording()) span.Note("bytes", from.size_bytes());
  if (context.device().is_gpu()) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    return core.gpu()->Copy(*stream, from, to);
  }
  GW_RETURN_IF_ERROR(context.WaitOnHost(*from.buffer(), Access::kRead));
  GW_RETURN_IF_ERROR(context.WaitOnHost(*to.buffer(), Access::kWrite));
  const CopyPlan plan = CopyPlan::Between(from, to);
  plan.Run(core.router().environment().cpu, from.data(), const_cast<void*>(to.data()), 0,
           plan.count);
  return absl::OkStatus();
}

}  // namespace gangway::internal
