// Gives each result of a fallback op the buffer, and so the order, of whatever it is an alias of.
#include <algorithm>

#include "eager.h"
#include "fallback.h"
#include "writes.h"

namespace gangway::internal {

absl::Status Fallback::AdoptResults(AbiResults& results) {
  bool may_alias = false;
  for (AbiResults::Tensor& result : results.tensors) {
    const LegacyValue* value = result.value.get();
    if (result.is_argument) {
      GW_ASSIGN_OR_RETURN(AnyTensor written, WrittenArgument(result.handle));
      result.Fill(std::move(written));
    } else if (value->dtype() == DType::kString ||  // Nothing writes strings, so it cannot show.
               (!value->device().is_gpu() && (plugin_.immutable() || value->unaliased()))) {
      result.Fill(AnyTensor(std::move(result.value)));
    } else {
      may_alias = true;
    }
  }
  return may_alias ? AdoptPossibleAliases(results) : absl::OkStatus();
}

[[gnu::flatten, gnu::noinline]] absl::Status Fallback::AdoptPossibleAliases(AbiResults& results) {
  Aliases aliases;
  GW_RETURN_IF_ERROR(AddOperands(aliases));
  for (AbiResults::Tensor& result : results.tensors) {
    if (!result.value) continue;
    GW_ASSIGN_OR_RETURN(AnyTensor adopted, AdoptResult(result.value, aliases));
    result.Fill(std::move(adopted));
    if (results.tensors.size() > 1) GW_RETURN_IF_ERROR(aliases.Add({result.value.get()}));
  }
  return absl::OkStatus();
}

absl::StatusOr<AnyTensor> Fallback::WrittenArgument(gw_handle* handle) const {
  for (size_t i = 0; i < operands_.size() && (abi_.flags & GW_CALL_TAKES_ARGUMENTS_BACK) != 0;
       ++i) {
    if (operands_[i].written && abi_.handle(i) == handle) return operands_[i].tensor;
  }
  return plugin_.Broken(InvalidArgument("it is no argument that may be given back"));
}

absl::Status Fallback::AddOperands(Aliases& aliases) const {
  if (plugin_.immutable()) return absl::OkStatus();
  for (Operand& operand : operands_) GW_RETURN_IF_ERROR(aliases.Add({&Given(operand), &operand}));
  return absl::OkStatus();
}

absl::StatusOr<AnyTensor> Fallback::AdoptResult(const Ref<LegacyValue>& result,
                                                const Aliases& aliases) {
  if (on_stream() && plugin_.allocates_on_stream() && result->unaliased())
    result->KeepInOrderOf(Ref<Stream>::Share(&event_->stream()));
  const auto [source, base] = aliases.BaseOf(*result);
  Ref<Buffer> alias;
  if (source != nullptr) source->MarkViewed();
  if (source != nullptr && IsDense(source->dtype()) && IsDense(result->dtype())) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, source->FindMemory());
    alias = memory->buffer();
    if (source->user_held()) result->MarkUserHeld();
    GW_RETURN_IF_ERROR(result->FindMemory(alias).status());
  }
  if (aliases.has_opaque() || !IsDense(result->dtype()))
    GW_RETURN_IF_ERROR(TieToOpaque(*result, aliases));
  if (result->device().is_gpu()) GW_RETURN_IF_ERROR(Track(*result, alias));
  if (base == nullptr || !base->copied) return AnyTensor(result);
  if (base->written && result->memory() != nullptr &&
      SameElements(*result->memory(), *source->memory()))
    return base->tensor;
  if (call_.Is(GW_OP_VIEW) || base->written) return DetachedView(*base);
  if (!alias) return AnyTensor(result);  // TieToOpaque has given it the copy
  // An op with nothing to do returns its argument. Any other alias is a view, declared or not.
  if (!SameElements(*result->memory(), *source->memory())) return DetachedView(*base);
  return invocation_.KeepCopy(*base, AnyTensor(result));
}

// Ties `value` to each operand and earlier result that it shares memory with, where one of the two
// is opaque, such as a sparse tensor and its indices. They cannot share a buffer, so they get one
// order, and the opaque one counts as an outside holder of the dense one.
[[gnu::noinline]] absl::Status Fallback::TieToOpaque(LegacyValue& value, const Aliases& aliases) {
  if (plugin_.immutable()) return absl::OkStatus();
  Sequencer* sequencer = &services_.scheduler->sequencer();
  GW_ASSIGN_OR_RETURN(const Aliases::Members kin, aliases.OpaqueKinOf(value));
  for (const auto& [other, operand] : kin) {
    other->MarkViewed();
    for (LegacyValue* each : {other, &value}) {
      if (!IsDense(each->dtype())) continue;
      GW_ASSIGN_OR_RETURN(const DenseTensor* memory, each->FindMemory());
      services_.host.exposed->Add(memory->buffer());
    }
    MergeOrders(*value.order(sequencer), *other->order(sequencer));
    if (operand == nullptr) continue;
    // It may have been given a copy, or a user-held value read afresh, which has another order.
    MergeOrders(*value.order(sequencer), *operand->handle->order(sequencer));
    if (!operand->copied) continue;
    operand->caching = Operand::Caching::kNever;
    operand->handle->DropConversions();
  }
  return absl::OkStatus();
}

// Records the op's device work in a value that it made, or gave other memory.
[[gnu::noinline]] absl::Status Fallback::Track(LegacyValue& value, const Ref<Buffer>& alias) {
  if (!value.device().is_gpu() || !plugin_.takes_stream()) return absl::OkStatus();
  if (value.device() == device_) return value.Track(event_, alias);
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream,
                      services_.host.devices->StreamOf(value.device(), *call_.options));
  GW_ASSIGN_OR_RETURN(const Ref<Event> fence, plugin_.FenceInto(*stream));
  if (!event_) event_ = fence;
  return value.Track(fence, alias);
}

// Copies each result of a pure op that is made of memory which the caller can write. False if an
// opaque one may be. That cannot be copied, so the op has to run again, on copies.
[[gnu::noinline]] absl::StatusOr<bool> Fallback::Detach(AbiResults& results) {
  bool has_opaque = false;
  for (AbiResults::Tensor& result : results.tensors) {
    has_opaque |= result.value->dtype() == DType::kOpaque;
    if (result.value->NeedsWait() && !waited_) continue;  // Only its copies were on the GPU.
    GW_ASSIGN_OR_RETURN(const bool kept, KeepsWritableMemory(*result.value));
    if (!kept) continue;
    const AnyTensor tensor(result.value);
    Router::Request request = invocation_.Request(plugin_.type(), tensor.device());
    GW_RETURN_IF_ERROR(RequireCopy(tensor, request));
    GW_ASSIGN_OR_RETURN(const Router::Converted copy, invocation_.Convert(tensor, request));
    result.value = Ref<LegacyValue>::Share(AsLegacy(copy.tensor));
  }
  if (!has_opaque) return true;
  std::vector<const Buffer*> lent;
  for (Operand& operand : operands_) {
    if (!IsReadInPlace(operand)) continue;
    lent.push_back(operand.tensor.box().memory()->buffer().get());
    operand.DropConversion();
  }
  return std::ranges::none_of(lent,
                              [&](const Buffer* each) { return StillHeld(services_, *each); });
}

// A framework need not wait for a copy to or from pinned memory, but a host tensor that is ready
// has its values, and may be written.
[[gnu::noinline]] absl::Status Fallback::AwaitPinnedMemory(const AbiResults& results) {
  const auto is_pinned = [&](const AnyTensor& tensor) {
    LegacyValue* value = AsLegacy(tensor);
    if (value == nullptr || value->device().is_gpu() || !IsDense(value->dtype()) ||
        value->size_bytes() == 0) {
      return false;
    }
    const absl::StatusOr<const DenseTensor*> memory = value->FindMemory();
    return memory.ok() && services_.gpu()->Locate((*memory)->data(), 1).ok();
  };
  // An operand that the op asked for on the host is one that the host reads.
  const bool reads = !on_stream() && std::ranges::any_of(operands_, is_pinned, &Operand::given);
  const auto value_of = [](const AbiResults::Tensor& each) {
    return *each.slot->As<TensorHandle>()->state().Latest();
  };
  if (!reads && std::ranges::none_of(results.tensors, is_pinned, value_of)) return absl::OkStatus();
  absl::Status allowed = invocation_.Context(device_).RecordHostSync();
  if (allowed.ok() || reads) allowed.Update(event_->Wait());
  return allowed;
}

}  // namespace gangway::internal
