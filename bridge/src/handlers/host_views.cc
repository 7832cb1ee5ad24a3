// Lets an op of an added device fall back. The host is given a view of each of the device's
// buffers, so whatever the op does with aliases it does just as it would there.
#include <map>

#include "convert.h"
#include "handler.h"
#include "writes.h"

namespace gangway::internal {
namespace {

// One call.
class HostViews {
 public:
  explicit HostViews(Invocation& invocation)
      : invocation_(invocation),
        services_(invocation.services),
        call_(invocation.call),
        args_(call_.args.begin(), call_.args.end()),
        attrs_(call_.attrs.begin(), call_.attrs.end()) {}

  absl::Status Run(const Handler& next, Values& results) {
    GW_RETURN_IF_ERROR(PrepareWrites(invocation_));
    for (Operand& operand : invocation_.operands) GW_RETURN_IF_ERROR(Add(operand));
    for (Value& each : args_) Substitute(each);
    for (Attr& each : attrs_) Substitute(each.value);
    Call inner = call_;
    inner.args = args_;
    inner.attrs = attrs_;
    absl::Status status = invocation_.RunInstead(inner, Device::Cpu(), next, results);
    if (status.ok() && call_.writes()) invocation_.SetWriting(!call_.Is(GW_OP_VIEW));
    for (auto& [handle, view] : views_) {
      if (view.operand->written) status.Update(FollowWrite(view));
    }
    for (Value& result : results) {
      ForEachTensor(result, [&](TensorHandle& each) {
        if (status.ok()) status = Adopt(each);
      });
    }
    return status;
  }

 private:
  struct View {
    Operand* operand;
    DenseTensor before;  // on the host
    TensorHandle handle;
  };

  // Any other operand crosses by an ordinary conversion.
  absl::StatusOr<const DenseTensor*> MemoryToView(const Operand& operand) const {
    LegacyValue* legacy = AsLegacy(operand.tensor);
    // An immutable runtime may keep what it is given, and has no views to get right.
    if (!operand.tensor.device().is_added() || !IsDense(operand.tensor.dtype()) ||
        call_.legacy->plugin().immutable() || (legacy != nullptr && legacy->lazy())) {
      return nullptr;
    }
    GW_RETURN_IF_ERROR(services_.host.devices->Check(operand.tensor.device()));
    if (legacy != nullptr) GW_RETURN_IF_ERROR(legacy->FindMemory().status());
    const DenseTensor* memory = operand.tensor.box().memory();
    const Mirror* mirror = memory != nullptr ? memory->buffer()->allocation()->mirror() : nullptr;
    return mirror != nullptr && mirror->foreign && !only_rearranges_ ? nullptr : memory;
  }

  absl::Status Add(Operand& given) {
    Operand& operand = invocation_.TwinOf(given);
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, MemoryToView(operand));
    if (memory == nullptr || views_.contains(operand.handle)) return absl::OkStatus();
    const Ref<Buffer>& buffer = memory->buffer();
    if (operand.written) GW_RETURN_IF_ERROR(invocation_.NoteWrite(operand));
    if (!only_rearranges_) {
      GW_RETURN_IF_ERROR(
          services_.added(buffer->device())
              .ToHost(invocation_.Context(Device::Cpu()),
                      {buffer.get(), operand.written ? Access::kWrite : Access::kRead},
                      services_.AllowsCopies(*call_.options)));
    }
    Ref<Buffer>& host = on_host_[buffer.get()];
    if (!host) {
      const Ref<Allocation>& bytes = buffer->allocation();
      GW_ASSIGN_OR_RETURN(host, Buffer::Adopt(bytes->data(), bytes->size(), bytes,
                                              {.read_only = buffer->read_only()}));
      host->allocation()->set_exposed(bytes->exposed());
      on_device_[host.get()] = buffer;
    }
    GW_ASSIGN_OR_RETURN(const DenseTensor view, InBuffer(host, *memory));
    views_.try_emplace(operand.handle, &operand, view, TensorHandle(DenseHostTensor::From(view)));
    return absl::OkStatus();
  }

  void Substitute(Value& value) {
    if (const auto* device = value.As<Device>(); device != nullptr && !named_) {
      named_ = *device;
      if (device->is_added()) value = Device::Cpu();
    }
    ForEachTensor(value, [&](TensorHandle& handle) {
      if (const auto view = views_.find(&handle.state()); view != views_.end())
        handle = view->second.handle;
    });
  }

  static absl::StatusOr<DenseTensor> InBuffer(Ref<Buffer> buffer, const DenseTensor& like) {
    return DenseTensor::Create(std::move(buffer), like.dtype(), like.layout(), like.byte_offset());
  }

  // The same elements on their device. Nothing if they are in no view.
  absl::StatusOr<std::optional<AnyTensor>> BackOnDevice(const AnyTensor& tensor) const {
    const DenseTensor* memory = tensor.box().memory();
    const auto known = on_device_.find(memory != nullptr ? memory->buffer().get() : nullptr);
    if (known == on_device_.end()) return std::nullopt;
    if (tensor.box().traits().lazy) {
      return FailedPrecondition("it would make a lazy conjugate or negation of memory on ",
                                known->second->device(), ". Use aten::conj_physical or aten::neg.");
    }
    GW_ASSIGN_OR_RETURN(DenseTensor dense, InBuffer(known->second, *memory));
    return OnDevice(std::move(dense), known->second->device());
  }

  // The op may have given the view another layout, or more room.
  absl::Status FollowWrite(const View& view) {
    Operand& operand = *view.operand;
    GW_ASSIGN_OR_RETURN(const AnyTensor now, Refresh(*view.handle.state().Latest()));
    const DenseTensor* memory = now.box().memory();
    const Ref<Buffer> buffer = operand.target()->buffer();
    if (const Buffer& host = *view.before.buffer(); host.data() != buffer->data()) {
      // Its aliases follow, as they have on the host.
      GW_ASSIGN_OR_RETURN(const Ref<Buffer> grown, Rehouse(view.before.buffer(), buffer->device()));
      services_.host.exposed->Move(*buffer, grown->allocation());
    }
    if (memory != nullptr && SameElements(*memory, *operand.target())) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(std::optional<AnyTensor> back, BackOnDevice(now));
    if (!back && memory != nullptr && !call_.Is(GW_OP_VIEW)) {
      GW_ASSIGN_OR_RETURN(back, ConvertTo(buffer->device(), now));
    }
    if (!back || AsLegacy(operand.tensor) != nullptr) {
      return FailedPrecondition("it would give ", operand.tensor.Describe(),
                                " a layout or memory that it cannot follow to. Write to a copy.");
    }
    return invocation_.Rebind(operand, *std::move(back));
  }

  // Memory of the device's for what a view has moved to.
  absl::StatusOr<Ref<Buffer>> Rehouse(const Ref<Buffer>& host, Device device) {
    const Layout bytes = *Layout::Compact({static_cast<int64_t>(host->size())});
    GW_ASSIGN_OR_RETURN(const auto all, DenseHostTensor::Create(host, DType::kUInt8, bytes));
    GW_ASSIGN_OR_RETURN(const AnyTensor placed, ConvertTo(device, all));
    const Ref<Buffer>& buffer = placed.box().memory()->buffer();
    // From here on the view stands for that.
    GW_ASSIGN_OR_RETURN(const Ref<Buffer> stand_in,
                        Buffer::Adopt(buffer->allocation()->data(), buffer->size(), buffer));
    host->state().MoveTo(stand_in->allocation());
    return buffer;
  }

  absl::StatusOr<AnyTensor> ConvertTo(Device device, AnyTensor tensor) const {
    GW_ASSIGN_OR_RETURN(auto placed,
                        invocation_.Convert(std::move(tensor), invocation_.DenseOn(device)));
    return placed.tensor;
  }

  absl::Status Adopt(TensorHandle& result) {
    GW_ASSIGN_OR_RETURN(AnyTensor value, ValueOf(result, HandleState::kNow));
    if (LegacyValue* legacy = AsLegacy(value); legacy != nullptr && legacy->has_parts())
      return CheckParts(*legacy);
    GW_ASSIGN_OR_RETURN(const std::optional<AnyTensor> back, BackOnDevice(value));
    if (back) result = value = *back;
    if (named_ && value.device() != *named_ && IsDense(value.dtype()))
      result = ConvertTo(*named_, std::move(value));
    return result.state().Get().status();
  }

  // Nothing would keep such a value up to date with the device.
  absl::Status CheckParts(const LegacyValue& opaque) const {
    GW_ASSIGN_OR_RETURN(const auto parts, opaque.Parts());
    for (const Ref<LegacyValue>& part : parts) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
      for (const auto& [handle, view] : views_) {
        if (!MayOverlap(*memory, view.before)) continue;
        return FailedPrecondition("its result would keep the memory of ",
                                  view.operand->tensor.Describe(),
                                  ", and is not dense. Convert that to the host first.");
      }
    }
    return absl::OkStatus();
  }

  Invocation& invocation_;
  Services& services_;
  const Call& call_;
  // Such an op touches no element. Some composite views copy where they cannot alias, and resize_
  // does when it grows.
  const bool only_rearranges_ = call_.Is(GW_OP_VIEW) && !call_.Is(GW_OP_COMPOSITE) &&
                                !call_.Is(GW_OP_UNINITIALISED) && !call_.writes();
  std::vector<Value> args_;
  std::vector<Attr> attrs_;
  std::optional<Device> named_;
  std::map<const HandleState*, View> views_;
  std::map<const Buffer*, Ref<Buffer>> on_host_;    // by the device's buffer
  std::map<const Buffer*, Ref<Buffer>> on_device_;  // by the host's
};

}  // namespace

Handler::Pointer OnHostViews(const Handler::Pointer& next) {
  return HandlerOf([next](Invocation& invocation, Values& results) {
    if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
    // A framework's own device makes such views itself.
    absl::Status status = invocation.call.original != nullptr
                              ? next->Run(invocation, results)
                              : HostViews(invocation).Run(*next, results);
    if (invocation.counted) invocation.call.counters->host_placed_calls.Add();
    return status;
  });
}

}  // namespace gangway::internal
