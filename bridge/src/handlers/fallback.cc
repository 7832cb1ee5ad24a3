#include "fallback.h"

#include <algorithm>

#include "bridge/src/legacy/copy_on_write.h"
#include "eager.h"
#include "writes.h"

namespace gangway::internal {
namespace {

// What records the device work on an operand. May be null.
const Buffer* TrackerOf(const Operand& operand) {
  const DenseTensor* target = operand.copied ? nullptr : operand.target();
  return target != nullptr ? target->buffer().get() : Given(operand).tracker();
}

Access AccessOf(const Operand& operand) { return operand.written ? Access::kWrite : Access::kRead; }

}  // namespace

Fallback::Fallback(Invocation& invocation, const LegacyOp& op, Device device, uint32_t flags)
    : invocation_(invocation),
      services_(invocation.services),
      call_(invocation.call),
      operands_(invocation.operands.data(), invocation.operands.size()),
      op_(op),
      plugin_(op.plugin()),
      device_(device),
      abi_(op.op, call_.args, call_.attrs, device) {
  abi_.flags = flags;
  abi_.thread_state = call_.thread_state;
  abi_.warnings = services_.warnings.handler ? &services_.warnings : nullptr;
  abi_.outcome = &outcome_;
  for (size_t i = 0; i < operands_.size(); ++i) abi_.DescribeTensor(i, operands_[i].tensor);
  if (plugin_.table().prepare != nullptr) prepared_ = call_.prepared->Take(op.loaded->plugin, abi_);
}

Fallback::~Fallback() {
  if (prepared_) call_.prepared->Return(std::move(prepared_));
}

[[gnu::noinline]] absl::Status Fallback::Place() {
  if (!plugin_.Has(device_)) return absl::UnimplementedError("");
  const auto is_opaque = [](const Operand& each) { return each.tensor.dtype() == DType::kOpaque; };
  const bool keeps = prepared_ && std::ranges::none_of(operands_, is_opaque);
  if (keeps && prepared_->placement) {
    placement_ = prepared_->placement->flags;
    return prepared_->placement->status;
  }
  for (size_t i = 0; i < operands_.size(); ++i) {
    const LegacyValue* own = Own(operands_[i]);
    abi_.SetHandle(i, own != nullptr ? own->handle() : nullptr);
  }
  placement_.resize(abi_.num_args);
  absl::Status placed = plugin_.Call(&gw_plugin::place, &abi_, placement_.data());
  if (keeps && (placed.ok() || absl::IsUnimplemented(placed)))
    prepared_->placement = {placed, placement_};
  return placed;
}

bool Fallback::TakesDestinations() const {
  return plugin_.table().takes_destinations != nullptr &&
         plugin_.table().takes_destinations(plugin_.legacy(), &abi_) != 0;
}

bool Fallback::NeverWaits() const {
  const auto on_host = [](uint8_t flags) { return (flags & GW_ARG_ON_HOST) != 0; };
  return invocation_.device.is_host() || (on_stream() && std::ranges::none_of(placement_, on_host));
}

absl::Status Fallback::Run(Values& values) {
  GW_RETURN_IF_ERROR(Lend());
  return on_stream() ? RunOnStream(values) : ExecuteAndAdopt(values);
}

[[gnu::noinline]] absl::Status Fallback::RunOnStream(Values& values) {
  return services_.host.devices->Run(device_, [&] { return ExecuteAndAdopt(values); });
}

// For a pure op that has kept memory which the caller can write, where no copy can be made of it.
[[gnu::cold, gnu::noinline]] absl::Status Fallback::RunOnCopies(Values& values) {
  values.clear();
  copies_writable_ = true;
  return Run(values);
}

bool Fallback::MustNotKeep(const Operand& operand) const {
  return call_.options->eager && plugin_.immutable() && IsWritableOutside(operand.tensor);
}

absl::Status Fallback::Lend() {
  if (call_.writes()) GW_RETURN_IF_ERROR(LendWritten());
  for (size_t i = 0; i < operands_.size(); ++i) {
    Operand& operand = operands_[i];
    if (!operand.written) GW_RETURN_IF_ERROR(Lend(operand));
    any_copied_ |= operand.copied;
    abi_.SetHandle(i, Given(operand).handle());
  }
  if (!call_.writes()) return absl::OkStatus();
  if (any_copied_) GW_RETURN_IF_ERROR(CheckCopies());
  for (const Operand& operand : operands_) {
    if (!operand.written) continue;
    if (operand.converted) GW_RETURN_IF_ERROR(invocation_.NoteWrite(operand));
    GW_RETURN_IF_ERROR(Given(operand).KnowStorageId());
  }
  return absl::OkStatus();
}

// These go first, so that an operand that is also read is the same tensor in both roles.
absl::Status Fallback::LendWritten() {
  GW_RETURN_IF_ERROR(PrepareWrites(invocation_));
  if (!invocation_.all_on_host()) GW_RETURN_IF_ERROR(invocation_.MakeWrittenDense());
  abi_.flags |= GW_CALL_TAKES_ARGUMENTS_BACK;
  for (Operand& operand : operands_) {
    operand.written =
        operand.written && &invocation_.TwinOf(operand) == &operand;  // once is enough
    if (!operand.written) continue;
    LegacyValue* own = Own(operand);
    GW_RETURN_IF_ERROR(own != nullptr ? LendOwnForWriting(operand, *own) : Lend(operand));
    // A result that is a user's tensor has to be an alias of it in their framework.
    if (own != nullptr && own->user_held()) abi_.flags &= ~GW_CALL_TAKES_ARGUMENTS_BACK;
  }
  return absl::OkStatus();
}

Device Fallback::DeviceFor(const Operand& operand) const {
  if (invocation_.all_on_host()) return Device::Cpu();
  // Only its own runtime could move a value with no dense form.
  if (!IsDense(operand.tensor.dtype()) && Own(operand) != nullptr) return operand.tensor.device();
  const bool on_host = !device_.is_gpu() || operand.tensor.dtype() == DType::kString ||
                       (placement_[operand.argument] & GW_ARG_ON_HOST) != 0;
  return on_host ? Device::Cpu() : device_;
}

absl::Status Fallback::Lend(Operand& operand) {
  // It must be the very handle that is written, even if its own would do.
  if (const Operand& twin = invocation_.TwinOf(operand); &twin != &operand && twin.written)
      [[unlikely]] {
    operand.converted = twin.converted;
    operand.copied = twin.copied;
    return absl::OkStatus();
  }
  const Device device = DeviceFor(operand);
  const bool must_copy = copies_writable_ && MustNotKeep(operand);
  if (!must_copy && invocation_.Reuse(operand, plugin_.type(), device)) return absl::OkStatus();
  Router::Request request = invocation_.Request(plugin_.type(), device);
  if (device_ != invocation_.device) request.transfer_reason = CopyReason::kNoDeviceKernel;
  if (must_copy) GW_RETURN_IF_ERROR(RequireCopy(operand.tensor, request));
  return invocation_.Convert(operand, request);
}

// An op may change the shape or the storage of a handle that it writes, and other tensors may be
// using the same handle. So it gets one that only this tensor has, except where only the old one
// will do: one that the framework's user holds, or that is more than its memory.
[[gnu::noinline]] absl::Status Fallback::LendOwnForWriting(Operand& operand, LegacyValue& own) {
  if (own.device() != DeviceFor(operand)) return Lend(operand);
  if (own.user_held() || own.lazy() || operand.target() == nullptr) {
    own.MarkUserHeld();
    return absl::OkStatus();
  }
  const auto is_private_handle = [&](const HandleState::Conversion& cached) {
    const LegacyValue* legacy = AsLegacy(cached.tensor);
    return legacy != nullptr && &legacy->plugin() == &plugin_ && !cached.copied &&
           !cached.for_users && !legacy->viewed() && legacy->device() == own.device();
  };
  if (auto cached = operand.handle->FindConversion(is_private_handle)) {
    operand.converted = std::move(cached->tensor);
    return absl::OkStatus();
  }
  GW_ASSIGN_OR_RETURN(
      Ref<LegacyValue> fresh,
      LegacyValue::Wrap(op_.loaded->Share(), *operand.target(), invocation_.Context(own.device())));
  operand.converted = LegacyTensor(std::move(fresh));
  operand.handle->CacheConversion({*operand.converted, /*copied=*/false}, operand.target());
  return absl::OkStatus();
}

// Refuses what a copy of an operand would get wrong, in an op that writes.
[[gnu::noinline]] absl::Status Fallback::CheckCopies() const {
  AddressIndex<HandleState*> targets;
  for (const Operand& each : operands_) {
    if (each.target() != nullptr && each.target()->size_bytes() != 0)
      targets.Add(RangeOf(*each.target()), each.handle);
  }
  for (const Operand& operand : operands_) {
    if (!operand.copied) continue;
    if (call_.Is(GW_OP_VIEW)) return DetachedView(operand);
    if (!operand.written) continue;
    bool overlaps = false;
    targets.ForEachOverlap(RangeOf(*operand.target()), [&](AddressRange, HandleState* other) {
      overlaps = other != operand.handle;
      return !overlaps;
    });
    if (operand.tensor.box().traits().lazy || RepeatsElements(*operand.target()) || overlaps) {
      return FailedPrecondition(
          "cannot write ", operand.tensor.Describe(), ": it has to be copied for ",
          plugin_.type().name(),
          ", and the write cannot be copied back, because it is lazy or overlaps memory that is "
          "written too. Write to a compact copy.");
    }
  }
  return absl::OkStatus();
}

absl::Status Fallback::ExecuteAndAdopt(Values& values) {
  const bool must_not_keep =
      call_.options->eager &&
      std::ranges::any_of(operands_, [&](const Operand& each) { return IsReadInPlace(each); });
  if (call_.args_given_up && plugin_.immutable() && !call_.has_effects() && !must_not_keep &&
      invocation_.device.is_host() && invocation_.job == nullptr) {
    abi_.release_args = &ReleaseArgs;
    abi_.release_args_context = this;
  }
  AbiResults results(values);
  absl::Status status = Execute(results.sink());
  // With results, the op has run, and what failed was the record of its work.
  if (!status.ok() && values.empty()) status = ReclaimAndRetry(status, results.sink());
  status.Update(results.Take(plugin_, op_.loaded));
  const bool moved = call_.writes() && (any_copied_ || (outcome_ & GW_OUTCOME_KEPT_LAYOUTS) == 0);
  if (moved) [[unlikely]] {
    // Whether or not the op has failed, their handles may no longer show these tensors.
    for (Operand& operand : operands_) {
      if (!operand.written) continue;
      operand.caching = Operand::Caching::kNever;
      operand.handle->DropConversions();
    }
  }
  GW_RETURN_IF_ERROR(status);
  if (must_not_keep) {
    GW_ASSIGN_OR_RETURN(const bool detached, Detach(results));
    if (!detached) [[unlikely]] {
      results.tensors.clear();
      return RunOnCopies(values);
    }
  }
  if (!device_.is_gpu() && results.size_bytes() > invocation_.operand_bytes())
    op_.cost.NoteGrowth();
  if (moved) GW_RETURN_IF_ERROR(AdoptWrites());
  GW_RETURN_IF_ERROR(AdoptResults(results));
  return event_ ? AwaitPinnedMemory(results) : absl::OkStatus();
}

// Releases the results of earlier ops that only this call's arguments refer to.
void Fallback::ReleaseArgs(void* self) {
  static const auto* const kGivenUp = new absl::Status(
      FailedPrecondition("the tensor was given up to an op, in a list that was moved from"));
  const Fallback& fallback = *static_cast<Fallback*>(self);
  for (const Operand& operand : fallback.operands_) {
    LegacyValue* own = operand.converted ? nullptr : AsLegacy(operand.tensor);
    if (own == nullptr || own->memory() != nullptr || !operand.handle->IsUnique() ||
        operand.argument >= fallback.call_.args.size()) {
      continue;
    }
    operand.handle->Set(*kGivenUp);
    if (own->IsUnique()) own->ReleaseHandle();
  }
}

absl::Status Fallback::Execute(gw_result_sink* sink) {
  if (!invocation_.all_on_host()) GW_RETURN_IF_ERROR(WaitForDevices());
  return device_.is_gpu() ? ExecuteOnGpu(sink) : CallPlugin(sink, nullptr);
}

// For the work on each operand that no stream of the plugin's will be ordered with.
[[gnu::noinline]] absl::Status Fallback::WaitForDevices() const {
  for (const Operand& operand : operands_) {
    const Buffer* buffer = TrackerOf(operand);
    if (buffer == nullptr || !buffer->allocation()->on_device() ||
        (on_stream() && operand.given().device().is_gpu())) {
      continue;
    }
    GW_RETURN_IF_ERROR(invocation_.Context(device_).WaitOnHost(*buffer, AccessOf(operand)));
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status Fallback::ExecuteOnGpu(gw_result_sink* sink) {
  const ConversionContext context = invocation_.Context(device_);
  if (on_stream()) {
    absl::InlinedVector<BufferUse, 4> uses;
    for (const Operand& operand : operands_) {
      const Buffer* buffer = TrackerOf(operand);
      // An immutable runtime sees a copy as read-only, but nothing else can see it at all.
      if (buffer != nullptr && buffer->memory_kind() != MemoryKind::kPageable &&
          !buffer->device().is_added())
        uses.push_back({buffer, buffer->read_only() ? Access::kRead : AccessOf(operand)});
    }
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    GW_ASSIGN_OR_RETURN(event_,
                        stream->Submit(uses, [&] { return CallPlugin(sink, stream->native()); }));
    return absl::OkStatus();
  }
  // No event can stand for work on a hidden stream. What that work reads is safe if it is frozen.
  waited_ = !plugin_.immutable() || std::ranges::any_of(operands_, [&](const Operand& each) {
    return each.written || (IsReadInPlace(each) && each.given().device().is_gpu());
  });
  if (waited_) GW_RETURN_IF_ERROR(context.RecordHostSync());
  absl::Status status =
      services_.host.devices->Run(device_, [&] { return CallPlugin(sink, nullptr); });
  if (waited_) status.Update(plugin_.WaitFor(device_));
  return status;
}

absl::Status Fallback::CallPlugin(gw_result_sink* sink, void* stream) {
  executed_ = true;
  abi_.stream = stream;
  if (prepared_) {
    if (prepared_->prepared == nullptr) [[unlikely]] {
      GW_RETURN_IF_ERROR(plugin_.Call(&gw_plugin::prepare, &abi_, &prepared_->prepared));
    }
    abi_.prepared = prepared_->prepared;
  }
  const WriterScope writer(services_.rows.copy_on_write, services_.AllowsCopies(*call_.options),
                           call_.counters);
  absl::Status status = plugin_.Call(&gw_plugin::execute, &abi_, sink);
  // An op that only rearranges a handle leaves the bytes as they were, even if it fails.
  invocation_.SetWriting(!call_.Is(GW_OP_VIEW) && (outcome_ & GW_OUTCOME_WROTE_NOTHING) == 0);
  return status;
}

// If a GPU is out of memory and the op can safely be tried again, gives the driver back what
// Gangway holds unused.
[[gnu::cold, gnu::noinline]] absl::Status Fallback::ReclaimAndRetry(const absl::Status& error,
                                                                    gw_result_sink* sink) {
  if (!absl::IsResourceExhausted(error) || !device_.is_gpu() || call_.has_effects() ||
      !invocation_.Context(device_).RecordHostSync().ok()) {
    return error;
  }
  services_.FlushLoans();
  services_.gpu()->Trim();
  return Execute(sink);
}

}  // namespace gangway::internal
