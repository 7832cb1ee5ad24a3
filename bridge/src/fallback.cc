// Runs an op in its legacy runtime: places it, lends it the operands, and works out afterwards what
// it wrote and what its results are made of.
#include <algorithm>

#include "aliases.h"
#include "convert.h"
#include "copy_on_write.h"
#include "eager.h"
#include "invocation.h"
#include "writes.h"

namespace gangway::internal {
namespace {

LegacyValue& FormOf(const Operand& operand) { return *AsLegacy(*operand.form); }

bool RepeatsElements(const DenseTensor& tensor) {
  for (size_t dim = 0; dim < tensor.shape().size(); ++dim) {
    if (tensor.shape()[dim] > 1 && tensor.strides()[dim] == 0) return tensor.num_elements() != 0;
  }
  return false;
}

class Fallback {
 public:
  Fallback(Invocation& invocation, const LegacyOp& op)
      : invocation_(invocation),
        core_(invocation.core),
        call_(invocation.call),
        operands_(absl::MakeSpan(invocation.operands)),
        plugin_(*op.plugin),
        is_view_((op.flags & GW_OP_VIEW) != 0),
        is_stateful_((op.flags & GW_OP_STATEFUL) != 0),
        abi_(op.op, call_.args, call_.attrs, call_.thread_state),
        device_(invocation.device) {
    abi_.SetWarnings(core_.WarningsOf(*call_.options));
  }

  // Moves the op to the host if the plugin has no kernel for the device.
  absl::Status Place() {
    if (!device_.is_gpu()) return absl::OkStatus();
    std::string cause;
    if (plugin_.Has(device_)) {
      if (intercepted()) return absl::OkStatus();
      for (size_t i = 0; i < operands_.size(); ++i) {
        const LegacyValue* own = Own(operands_[i]);
        abi_.SetTensor(i, operands_[i].tensor, own != nullptr ? own->handle() : nullptr);
      }
      placement_.resize(call_.args.size() + call_.attrs.size());
      absl::Status placed = plugin_.Call(&gw_plugin::place, abi_.On(device_), placement_.data());
      if (!absl::IsUnimplemented(placed)) return placed;
      if (!core_.policy.allow_host_placement && !placed.message().empty()) {
        cause = absl::StrCat(" (", placed.message(), ")");
      }
    }
    if (!core_.policy.allow_host_placement) {
      return FailedPrecondition(plugin_.type().name(), " has no kernel for it on ", device_, cause,
                                ", and the policy forbids running it on the host. Add a kernel, or "
                                "set Policy::allow_host_placement.");
    }
    device_ = Device::Cpu();
    return absl::OkStatus();
  }

  bool host_placed() const { return device_ != invocation_.device; }
  // False if the call was refused before the plugin saw it.
  bool executed() const { return executed_; }
  // Whether nothing in Run would wait for a device.
  bool NeverWaits() const {
    const auto on_host = [](uint8_t flags) { return (flags & GW_ARG_ON_HOST) != 0; };
    return !invocation_.device.is_gpu() ||
           (on_stream() && std::ranges::none_of(placement_, on_host));
  }

  absl::StatusOr<Values> Run() {
    GW_RETURN_IF_ERROR(PrepareWrites(invocation_));
    // Written operands go first, so that one that is also read is the same tensor in both roles.
    for (Operand& operand : operands_) {
      if (operand.written) GW_RETURN_IF_ERROR(LendForWriting(operand));
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!operands_[i].written) GW_RETURN_IF_ERROR(Lend(operands_[i]));
      GW_RETURN_IF_ERROR(CheckCopy(operands_[i]));
      abi_.SetTensor(i, *operands_[i].form, FormOf(operands_[i]).handle());
    }
    for (const Operand& operand : operands_) {
      if (operand.written && &operand.form->box() != &operand.tensor.box())
        GW_RETURN_IF_ERROR(invocation_.NoteWrite(operand));
    }

    if (!on_stream() || intercepted()) return ExecuteAndSettle();
    absl::StatusOr<Values> values;
    GW_RETURN_IF_ERROR(core_.host.devices->Run(device_, [&] {
      values = ExecuteAndSettle();
      return absl::OkStatus();
    }));
    return values;
  }

  absl::Status Settle(AbiResults& results) {
    Aliases aliases;
    GW_RETURN_IF_ERROR(AddOperands(aliases));
    for (const AbiResults::Tensor& result : results.tensors) {
      GW_ASSIGN_OR_RETURN(*result.slot, Settle(result.value, aliases));
      if (results.tensors.size() > 1) GW_RETURN_IF_ERROR(aliases.Add({result.value.get()}));
    }
    return absl::OkStatus();
  }

 private:
  bool on_stream() const { return device_.is_gpu() && plugin_.takes_stream(); }
  bool intercepted() const { return call_.options->intercepted && on_stream(); }

  // Whether the plugin must not be left with the operand's own memory. See CallOptions::eager.
  bool MustNotKeep(const Operand& operand) const {
    return call_.options->eager && plugin_.immutable() && IsWritableOutside(operand.tensor);
  }
  bool IsReadInPlace(const Operand& operand) const {
    return MustNotKeep(operand) && !operand.copied;
  }

  absl::Status AddOperands(Aliases& aliases) const {
    if (plugin_.immutable()) return absl::OkStatus();
    for (Operand& operand : operands_)
      GW_RETURN_IF_ERROR(aliases.Add({&FormOf(operand), &operand}));
    return absl::OkStatus();
  }

  absl::StatusOr<Values> ExecuteAndSettle() {
    Values values;
    AbiResults results(values);
    absl::Status status = Execute(results.sink());
    // With results, the op has run, and what failed was the record of its work.
    if (!status.ok() && absl::IsResourceExhausted(status) && values.empty() && Reclaim())
      status = Execute(results.sink());
    status.Update(results.Take(plugin_));
    GW_RETURN_IF_ERROR(status);
    if (std::ranges::any_of(operands_, [&](const Operand& each) { return IsReadInPlace(each); })) {
      GW_ASSIGN_OR_RETURN(const bool detached, Detach(results));
      if (!detached) {
        results.tensors.clear();
        copies_writable_ = true;
        return Run();
      }
    }
    if (!device_.is_gpu() && results.size_bytes() > invocation_.OperandBytes())
      call_.legacy->pace.NoteGrowth();
    GW_RETURN_IF_ERROR(FinishWrites());
    GW_RETURN_IF_ERROR(Settle(results));
    if (event_ && !call_.options->intercepted) GW_RETURN_IF_ERROR(AwaitPinnedMemory(results));
    invocation_.UpdateCaches();
    return values;
  }

  // Copies each result of a pure op that is made of memory which the caller can write. False if an
  // opaque one may be. That cannot be copied, so the op has to run again, on copies.
  absl::StatusOr<bool> Detach(AbiResults& results) {
    bool has_opaque = false;
    for (AbiResults::Tensor& result : results.tensors) {
      has_opaque |= result.value->dtype() == DType::kOpaque;
      if (result.value->NeedsWait() && !waited_) continue;  // Only its copies were on the GPU.
      GW_ASSIGN_OR_RETURN(const bool kept, KeepsWritableMemory(*result.value));
      if (!kept) continue;
      const AnyTensor alias = LegacyTensor(result.value);
      Router::Request request = invocation_.Request(plugin_.type(), alias.device());
      GW_RETURN_IF_ERROR(RequireCopy(alias, request));
      GW_ASSIGN_OR_RETURN(const auto copy, Convert(core_, alias, request, *call_.options).Await());
      result.value = Ref<LegacyValue>::Share(AsLegacy(copy.tensor));
    }
    if (!has_opaque) return true;
    std::vector<const Buffer*> lent;
    for (Operand& operand : operands_) {
      if (!IsReadInPlace(operand)) continue;
      lent.push_back(operand.tensor.box().memory()->buffer().get());
      operand.form.reset();
      operand.origin = Operand::Origin::kOwn;
    }
    return std::ranges::none_of(lent, [&](const Buffer* each) { return StillHeld(core_, *each); });
  }

  // A framework need not wait for a copy to or from pinned memory, but a host tensor that is ready
  // has its values, and may be written.
  absl::Status AwaitPinnedMemory(const AbiResults& results) {
    const auto is_pinned = [&](LegacyValue& value) {
      if (value.device().is_gpu() || !IsDense(value.dtype()) || value.size_bytes() == 0)
        return false;
      const absl::StatusOr<const DenseTensor*> home = value.FindHome();
      return home.ok() && core_.gpu()->Locate((*home)->data(), 1).ok();
    };
    // An operand that the op asked for on the host is one that the host reads.
    const bool reads = !on_stream() && std::ranges::any_of(operands_, is_pinned, FormOf);
    const auto value_of = [](const AbiResults::Tensor& each) -> LegacyValue& {
      return *each.value;
    };
    if (!reads && std::ranges::none_of(results.tensors, is_pinned, value_of))
      return absl::OkStatus();
    absl::Status allowed = invocation_.Context(device_).RecordHostSync();
    if (allowed.ok() || reads) allowed.Update(event_->Wait());
    return allowed;
  }

  // The operand's value, if it is in this plugin already.
  LegacyValue* Own(const Operand& operand) const {
    LegacyValue* legacy = AsLegacy(operand.tensor);
    return legacy != nullptr && &legacy->plugin() == &plugin_ ? legacy : nullptr;
  }

  absl::StatusOr<Router::Request> RequestFor(const Operand& operand) const {
    const bool on_host = operand.tensor.dtype() == DType::kString || !device_.is_gpu() ||
                         (!intercepted() && (placement_[operand.argument] & GW_ARG_ON_HOST) != 0);
    Router::Request request =
        invocation_.Request(plugin_.type(), on_host ? Device::Cpu() : device_);
    // Only its own runtime could move a value with no dense form.
    if (intercepted() || (!IsDense(operand.tensor.dtype()) && Own(operand) != nullptr))
      request.device = operand.tensor.device();
    if (host_placed()) request.transfer_reason = CopyReason::kNoDeviceKernel;
    if (copies_writable_ && MustNotKeep(operand))
      GW_RETURN_IF_ERROR(RequireCopy(operand.tensor, request));
    return request;
  }

  absl::Status Lend(Operand& operand) {
    GW_ASSIGN_OR_RETURN(const Router::Request request, RequestFor(operand));
    return invocation_.Load(operand, request);
  }

  // An op may change the shape or the storage of a handle that it writes, and other tensors may be
  // using the same handle. So it gets a new one, except where only the old one will do: one that
  // the framework's user holds, or that is more than its memory.
  absl::Status LendForWriting(Operand& operand) {
    GW_ASSIGN_OR_RETURN(const Router::Request request, RequestFor(operand));
    const Operand* twin = invocation_.Find(operand.handle);
    LegacyValue* own = operand.tensor.device() == request.device ? Own(operand) : nullptr;
    if (twin != &operand) {
      operand.form = twin->form;
      operand.copied = twin->copied;
      operand.written = false;  // once is enough
    } else if (own != nullptr && (own->is_volatile() || own->lazy() || !operand.target)) {
      own->MarkVolatile();
      operand.form = operand.tensor;
    } else if (own != nullptr) {
      GW_ASSIGN_OR_RETURN(
          Ref<LegacyValue> fresh,
          LegacyValue::Wrap(plugin_, *operand.target, invocation_.Context(own->device())));
      operand.form = LegacyTensor(std::move(fresh));
    } else {
      GW_ASSIGN_OR_RETURN(auto converted,
                          Convert(core_, operand.tensor, request, *call_.options).Await());
      operand.form = std::move(converted.tensor);
      operand.copied = converted.copied;
    }
    return absl::OkStatus();
  }

  // Refuses what a copy of the operand would get wrong.
  absl::Status CheckCopy(const Operand& operand) {
    if (!operand.copied || call_.effects.empty()) return absl::OkStatus();
    if (is_view_) return DetachedView(operand);
    if (!operand.written) return absl::OkStatus();
    if (!targets_) {
      targets_.emplace();
      for (const Operand& each : operands_) {
        if (each.written && each.target && each.target->size_bytes() != 0)
          targets_->Add(RangeOf(*each.target), each.handle);
      }
    }
    bool overlaps = false;
    targets_->ForEachOverlap(RangeOf(*operand.target), [&](AddressRange, HandleState* other) {
      overlaps = other != operand.handle;
      return !overlaps;
    });
    if (operand.tensor.box().traits().lazy || RepeatsElements(*operand.target) || overlaps) {
      return FailedPrecondition(
          "cannot write ", operand.tensor.Describe(), ": it has to be copied for ",
          plugin_.type().name(),
          ", and the write cannot be copied back, because it is lazy or overlaps memory that is "
          "written too. Write to a compact copy.");
    }
    return absl::OkStatus();
  }

  absl::Status Execute(gw_result_sink* sink) {
    const ConversionContext context = invocation_.Context(device_);
    absl::InlinedVector<BufferUse, 4> uses;
    for (const Operand& operand : operands_) {
      const Access access = operand.written ? Access::kWrite : Access::kRead;
      const Buffer* buffer = operand.written && !operand.copied && operand.target
                                 ? operand.target->buffer().get()
                                 : FormOf(operand).tracker();
      if (buffer == nullptr) continue;
      if (!on_stream() || !operand.form->device().is_gpu())
        GW_RETURN_IF_ERROR(context.WaitOnHost(*buffer, access));
      // An immutable runtime sees a copy as read-only, but nothing else can see it at all.
      if (on_stream() && buffer->memory_kind() != MemoryKind::kPageable) {
        uses.push_back({buffer, buffer->read_only() ? Access::kRead : access});
      }
    }
    const auto execute = [&](void* stream) {
      executed_ = true;
      const WriterScope writer(core_.rows.copy_on_write, core_.AllowsCopies(*call_.options),
                               &call_.op->counters);
      absl::Status status = plugin_.Call(&gw_plugin::execute, abi_.On(device_, stream), sink);
      // An op that only rearranges a handle leaves the bytes as they were, even if it fails.
      invocation_.SetWriting(!is_view_ && !abi_.wrote_nothing());
      return status;
    };
    if (!device_.is_gpu()) return execute(nullptr);
    if (on_stream()) {
      GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
      GW_ASSIGN_OR_RETURN(event_, stream->Submit(uses, [&] { return execute(stream->native()); }));
      return absl::OkStatus();
    }
    // No event can stand for work on a hidden stream. What that work reads is safe if it is frozen.
    waited_ = !plugin_.immutable() || std::ranges::any_of(operands_, [&](const Operand& each) {
      return each.written || (IsReadInPlace(each) && each.form->device().is_gpu());
    });
    if (waited_) GW_RETURN_IF_ERROR(context.RecordHostSync());
    absl::Status status = core_.host.devices->Run(device_, [&] { return execute(nullptr); });
    if (waited_) status.Update(plugin_.WaitFor(device_));
    return status;
  }

  // Gives the driver back what Gangway holds unused, if the op can safely be tried again.
  bool Reclaim() {
    if (!device_.is_gpu() || is_stateful_ || !call_.effects.empty()) return false;
    if (!invocation_.Context(device_).RecordHostSync().ok()) return false;
    core_.FlushLoans();
    core_.gpu()->Trim();
    return true;
  }

  // Records the op's device work in a value that it made, or gave other memory.
  absl::Status Track(LegacyValue& value, const Ref<Buffer>& alias) {
    if (!value.device().is_gpu() || !plugin_.takes_stream()) return absl::OkStatus();
    if (value.device() == device_) return value.Track(event_, alias);
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream,
                        core_.host.devices->StreamOf(value.device(), *call_.options));
    GW_ASSIGN_OR_RETURN(const Ref<Event> fence, plugin_.FenceInto(*stream));
    if (!event_) event_ = fence;
    return value.Track(fence, alias);
  }

  absl::Status FinishWrites() {
    if (call_.effects.empty()) return absl::OkStatus();
    std::vector<AnyTensor> lent;  // which the aliases refer to
    Aliases aliases;
    GW_RETURN_IF_ERROR(AddOperands(aliases));
    for (Operand& operand : operands_) {
      if (!operand.written) continue;
      lent.push_back(*operand.form);
      GW_RETURN_IF_ERROR(FinishWrite(operand, aliases));
    }
    return absl::OkStatus();
  }

  // Brings the caller's handle and memory up to date with what the op did to their form.
  absl::Status FinishWrite(Operand& operand, const Aliases& aliases) {
    const AnyTensor before = *operand.form;
    if (plugin_.immutable()) return operand.copied ? WriteBack(operand, before) : absl::OkStatus();
    GW_ASSIGN_OR_RETURN(const Ref<LegacyValue> fresh, FormOf(operand).Reinspect());
    if (fresh->device() != before.device()) {
      return FailedPrecondition("it would move ", operand.tensor.Describe(), " to ",
                                fresh->device(),
                                ", and a tensor never changes device. Convert it instead.");
    }
    GW_RETURN_IF_ERROR(Relocate(*fresh, FormOf(operand), aliases.BaseOf(*fresh)));
    const DenseTensor* was = before.box().memory();
    const DenseTensor* now = fresh->home();
    operand.form = LegacyTensor(fresh);
    if (!IsDense(fresh->dtype())) GW_RETURN_IF_ERROR(TieToOpaque(*fresh, aliases));
    if (operand.copied) return WriteBack(operand, before);
    if (was != nullptr && now != nullptr && was->buffer() == now->buffer() &&
        SameElements(*was, *now)) {
      return absl::OkStatus();
    }
    if (now != nullptr && fresh->is_volatile()) {
      fresh->Expose(call_.options->intercepted);
      if (on_stream() && !intercepted()) GW_RETURN_IF_ERROR(fresh->NoteBorrow(fresh->handle()));
    }
    if (Own(operand) != nullptr || now == nullptr || fresh->lazy())
      return Rebind(operand, *operand.form);
    return Rebind(operand, OnDevice(*now, operand.tensor.device()));
  }

  // Finds the memory of a written handle: what it had, another operand's, or a new allocation.
  absl::Status Relocate(LegacyValue& fresh, const LegacyValue& before, Aliases::Member base) {
    if (!IsDense(fresh.dtype())) return absl::OkStatus();
    const Ref<Buffer> buffer = before.home() != nullptr ? before.home()->buffer() : nullptr;
    if (buffer && (fresh.storage_id() == before.storage_id() ||
                   (buffer->size() == 0 && base.value == nullptr))) {
      const Ref<Allocation> old = buffer->allocation();
      GW_RETURN_IF_ERROR(fresh.Rehouse(*before.home(), is_view_ ? Access::kRead : Access::kWrite));
      return fresh.home()->buffer()->allocation() != old ? Track(fresh, nullptr) : absl::OkStatus();
    }
    Ref<Buffer> alias = buffer;
    if (base.value != nullptr) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* home, base.value->FindHome());
      alias = home->buffer();
      base.operand->origin = Operand::Origin::kOwn;  // its form is no longer Gangway's alone
    }
    GW_RETURN_IF_ERROR(fresh.FindHome(alias).status());
    return Track(fresh, alias);
  }

  absl::Status WriteBack(Operand& operand, const AnyTensor& before) {
    const Device home = operand.tensor.device();
    GW_ASSIGN_OR_RETURN(const DenseTensor* written, FormOf(operand).FindHome());
    GW_ASSIGN_OR_RETURN(AnyTensor source, OnDevice(*written, before.device()));
    Router::Request request = invocation_.Request(DenseTypeOn(home), home);
    request.transfer_reason = CopyReason::kWriteBack;
    GW_ASSIGN_OR_RETURN(auto back,
                        core_.router().Convert(std::move(source), request, *call_.options).Await());
    if (written->shape() != before.shape() || written->dtype() != before.dtype()) {
      if (operand.target->buffer()->size() == 0 || written->dtype() != before.dtype())
        return Rebind(operand, std::move(back.tensor));
      GW_RETURN_IF_ERROR(Resize(operand, *written));
    }
    GW_RETURN_IF_ERROR(
        CopyInto(core_, invocation_.Context(home), *back.tensor.box().memory(), *operand.target));
    core_.rows.write_back.RecordCopy(CopyReason::kWriteBack, written->size_bytes(),
                                     &call_.op->counters);
    return absl::OkStatus();
  }

  // Gives a copied operand the shape that the op gave its copy. It keeps its buffer and its offset,
  // so that the write reaches its aliases.
  absl::Status Resize(Operand& operand, const DenseTensor& written) {
    const Ref<Buffer> buffer = operand.target->buffer();
    const size_t offset = operand.target->byte_offset();
    if (const size_t size = offset + written.size_bytes(); size > buffer->size()) {
      if (buffer->allocation()->exposed()) return Outgrown(*operand.target, written.shape());
      GW_RETURN_IF_ERROR(MoveToPrivateCopy(invocation_, buffer, size, CopyReason::kWriteBack));
    }
    GW_ASSIGN_OR_RETURN(
        operand.target,
        DenseTensor::Create(buffer, written.dtype(), *Layout::Compact(written.shape()), offset));
    return Rebind(operand, OnDevice(*operand.target, operand.tensor.device()));
  }

  absl::Status Rebind(Operand& operand, absl::StatusOr<AnyTensor> tensor) {
    GW_ASSIGN_OR_RETURN(operand.tensor, std::move(tensor));
    invocation_.job->Rebind(*operand.handle, operand.tensor);
    return absl::OkStatus();
  }

  // Ties `value` to each operand and earlier result that it shares memory with, where one of the
  // two is opaque, such as a sparse tensor and its indices. They cannot share a buffer, so they get
  // one order, and the opaque one counts as an outside holder of the dense one.
  absl::Status TieToOpaque(LegacyValue& value, const Aliases& aliases) {
    if (plugin_.immutable()) return absl::OkStatus();
    Sequencer* sequencer = &core_.scheduler->sequencer();
    GW_ASSIGN_OR_RETURN(const Aliases::Members kin, aliases.OpaqueKinOf(value));
    for (const auto& [other, operand] : kin) {
      for (LegacyValue* each : {other, &value}) {
        if (!IsDense(each->dtype())) continue;
        GW_ASSIGN_OR_RETURN(const DenseTensor* home, each->FindHome());
        core_.host.exposed->Add(home->buffer());
      }
      MergeOrders(*value.storage(sequencer), *other->storage(sequencer));
      if (operand == nullptr) continue;
      // The form may be a copy, or a volatile value read afresh, and so have another order.
      MergeOrders(*value.storage(sequencer), *operand->handle->storage(sequencer));
      if (!operand->copied) continue;
      operand->origin = Operand::Origin::kOwn;
      operand->handle->DropForms();
    }
    return absl::OkStatus();
  }

  // Gives a result the buffer, and so the order, of whatever it is an alias of.
  absl::StatusOr<AnyTensor> Settle(const Ref<LegacyValue>& result, const Aliases& aliases) {
    // Nothing writes strings, so whether they alias cannot show.
    if (result->dtype() == DType::kString) return LegacyTensor(result);
    if (intercepted() || (on_stream() && plugin_.allocates_on_stream() && result->unaliased()))
      result->KeepInOrderOf(Ref<Stream>::Share(&event_->stream()), intercepted());
    const auto [source, base] = aliases.BaseOf(*result);
    Ref<Buffer> alias;
    if (source != nullptr && IsDense(source->dtype()) && IsDense(result->dtype())) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* home, source->FindHome());
      alias = home->buffer();
      if (source->is_volatile()) result->MarkVolatile();
      GW_RETURN_IF_ERROR(result->FindHome(alias).status());
    }
    GW_RETURN_IF_ERROR(TieToOpaque(*result, aliases));
    GW_RETURN_IF_ERROR(Track(*result, alias));
    if (base == nullptr || !base->copied) return LegacyTensor(result);
    if (base->written && result->home() != nullptr &&
        SameElements(*result->home(), *source->home()))
      return base->tensor;
    if (is_view_ || base->written) return DetachedView(*base);
    if (!alias) return LegacyTensor(result);  // TieToOpaque has given it the copy
    // An op with nothing to do returns its argument. Any other alias is a view, declared or not.
    if (!SameElements(*result->home(), *source->home())) return DetachedView(*base);
    return invocation_.KeepCopy(*base, LegacyTensor(result));
  }

  Invocation& invocation_;
  Core& core_;
  const Call& call_;
  const absl::Span<Operand> operands_;
  Plugin& plugin_;
  const bool is_view_;
  const bool is_stateful_;
  // An op with effects may keep an operand where no result shows it, and cannot be run again.
  bool copies_writable_ = call_.has_effects();
  bool executed_ = false;
  bool waited_ = false;                                // for a hidden stream
  std::optional<AddressIndex<HandleState*>> targets_;  // made for CheckCopy
  AbiCall abi_;
  Device device_;
  AbiCall::Flags placement_;
  Ref<Event> event_;  // after the op's work, if a plugin that takes a stream has queued any
};

}  // namespace

absl::Status SettleResults(Invocation& invocation, const LegacyOp& op, AbiResults& results) {
  return Fallback(invocation, op).Settle(results);
}

absl::StatusOr<Values> RunFallback(Invocation& invocation, const LegacyOp& op, bool declined) {
  const bool at_hand = invocation.OperandsAtHand();
  if (invocation.Defer(at_hand && op.pace.quick())) return Values();
  const Stopwatch stopwatch;
  Fallback fallback(invocation, op);
  GW_RETURN_IF_ERROR(fallback.Place());
  if (invocation.Defer(fallback.NeverWaits())) return Values();
  absl::StatusOr<Values> values = fallback.Run();
  if (!fallback.executed()) return values;

  const uint64_t ns = stopwatch.ElapsedNs();
  if (at_hand && values.ok()) op.pace.Note(ns);
  OpCounters& counters = invocation.call.op->counters;
  counters.fallback_calls.Add();
  counters.fallback_ns.Add(ns);
  if (declined) counters.declined_calls.Add();
  if (fallback.host_placed()) counters.host_placed_calls.Add();
  return values;
}

}  // namespace gangway::internal
