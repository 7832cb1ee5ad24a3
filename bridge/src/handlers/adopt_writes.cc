// Brings the caller's handles and memory up to date with what a fallback op did to the tensors that
// it was given to write: copies, new layouts and new storages.
#include "fallback.h"
#include "writes.h"

namespace gangway::internal {

[[gnu::noinline]] absl::Status Fallback::AdoptWrites() {
  std::vector<AnyTensor> lent;  // which the aliases refer to
  Aliases aliases;
  GW_RETURN_IF_ERROR(AddOperands(aliases));
  for (Operand& operand : operands_) {
    if (!operand.written) continue;
    lent.push_back(operand.given());
    GW_RETURN_IF_ERROR(AdoptWrite(operand, aliases));
  }
  return absl::OkStatus();
}

absl::Status Fallback::AdoptWrite(Operand& operand, const Aliases& aliases) {
  const AnyTensor before = operand.given();
  if (plugin_.immutable()) return operand.copied ? WriteBack(operand, before) : absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Ref<LegacyValue> fresh, Given(operand).Reinspect());
  if (fresh->device() != before.device()) {
    return FailedPrecondition("it would move ", operand.tensor.Describe(), " to ", fresh->device(),
                              ", and a tensor never changes device. Convert it instead.");
  }
  GW_RETURN_IF_ERROR(Relocate(*fresh, Given(operand), aliases.BaseOf(*fresh)));
  const DenseTensor* was = before.box().memory();
  const DenseTensor* now = fresh->memory();
  operand.converted = AnyTensor(fresh);
  if (!IsDense(fresh->dtype())) GW_RETURN_IF_ERROR(TieToOpaque(*fresh, aliases));
  if (operand.copied) return WriteBack(operand, before);
  if (was != nullptr && now != nullptr && was->buffer() == now->buffer() &&
      SameElements(*was, *now)) {
    return absl::OkStatus();
  }
  if (now != nullptr && fresh->user_held()) {
    fresh->Expose();
    if (on_stream()) GW_RETURN_IF_ERROR(fresh->NoteBorrow(fresh->handle()));
  }
  if (Own(operand) != nullptr || now == nullptr || fresh->lazy())
    return invocation_.Rebind(operand, *operand.converted);
  return invocation_.Rebind(operand, OnDevice(*now, operand.tensor.device()));
}

// Finds the memory of a written handle: what it had, another operand's, or a new allocation.
absl::Status Fallback::Relocate(LegacyValue& fresh, const LegacyValue& before,
                                Aliases::Member base) {
  if (!IsDense(fresh.dtype())) return absl::OkStatus();
  const Ref<Buffer> buffer = before.memory() != nullptr ? before.memory()->buffer() : nullptr;
  if (buffer && (fresh.storage_id() == before.storage_id() ||
                 (buffer->size() == 0 && base.value == nullptr))) {
    const Ref<Allocation> old = buffer->allocation();
    GW_RETURN_IF_ERROR(fresh.FollowReallocation(
        *before.memory(), call_.Is(GW_OP_VIEW) ? Access::kRead : Access::kWrite));
    return fresh.memory()->buffer()->allocation() != old ? Track(fresh, nullptr) : absl::OkStatus();
  }
  Ref<Buffer> alias = buffer;
  if (base.value != nullptr) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, base.value->FindMemory());
    alias = memory->buffer();
    base.value->MarkViewed();
    base.operand->caching = Operand::Caching::kNever;  // its handle is no longer Gangway's alone
  }
  GW_RETURN_IF_ERROR(fresh.FindMemory(alias).status());
  return Track(fresh, alias);
}

absl::Status Fallback::WriteBack(Operand& operand, const AnyTensor& before) {
  const Device device = operand.tensor.device();
  GW_ASSIGN_OR_RETURN(const DenseTensor* written, Given(operand).FindMemory());
  GW_ASSIGN_OR_RETURN(AnyTensor source, OnDevice(*written, before.device()));
  Router::Request request = invocation_.DenseOn(device);
  request.transfer_reason = CopyReason::kWriteBack;
  GW_ASSIGN_OR_RETURN(Router::Converted back, invocation_.Convert(std::move(source), request));
  if (written->shape() != before.shape() || written->dtype() != before.dtype()) {
    if (operand.target()->buffer()->size() == 0 || written->dtype() != before.dtype())
      return invocation_.Rebind(operand, std::move(back.tensor));
    GW_RETURN_IF_ERROR(Resize(operand, *written));
  }
  GW_RETURN_IF_ERROR(CopyInto(services_, invocation_.Context(device), *back.tensor.box().memory(),
                              *operand.target()));
  services_.rows.write_back.RecordCopy(CopyReason::kWriteBack, written->size_bytes(),
                                       call_.counters);
  return absl::OkStatus();
}

// Gives a copied operand the shape that the op gave its copy. It keeps its buffer and its offset,
// so that the write reaches its aliases.
absl::Status Fallback::Resize(Operand& operand, const DenseTensor& written) {
  const Ref<Buffer> buffer = operand.target()->buffer();
  const size_t offset = operand.target()->byte_offset();
  if (const size_t size = offset + written.size_bytes(); size > buffer->size()) {
    if (buffer->allocation()->exposed()) return Outgrown(*operand.target(), written.shape());
    GW_RETURN_IF_ERROR(MoveToPrivateCopy(services_, *call_.options, call_.counters, buffer, size,
                                         CopyReason::kWriteBack));
  }
  GW_ASSIGN_OR_RETURN(
      DenseTensor resized,
      DenseTensor::Create(buffer, written.dtype(), *Layout::Compact(written.shape()), offset));
  return invocation_.Rebind(operand, OnDevice(std::move(resized), operand.tensor.device()));
}

}  // namespace gangway::internal
