#include "legacy_value.h"

#include <algorithm>

#include "abi_call.h"
#include "lender.h"

namespace gangway::internal {

absl::StatusOr<Ref<LegacyValue>> LegacyValue::Take(PluginRef plugin, gw_handle* handle) {
  if (handle == nullptr) return plugin->Broken(InvalidArgument("its handle is null"));
  auto value = Ref<LegacyValue>::Adopt(new LegacyValue(std::move(plugin), handle));
  GW_RETURN_IF_ERROR(value->Inspect());
  return value;
}

absl::StatusOr<Ref<LegacyValue>> LegacyValue::Adopt(Plugin& plugin, gw_handle* handle,
                                                    const CallOptions& options) {
  auto value = Ref<LegacyValue>::Adopt(new LegacyValue(plugin, handle));
  absl::Status status = [&]() -> absl::Status {
    GW_RETURN_IF_ERROR(value->Inspect());
    value->intercepted_ = options.intercepted;
    if (options.intercepted) value->KeepInOrderOf(options.stream);
    if (!plugin.immutable()) value->MarkUserHeld();
    // These callers leave no op pending on such memory, so it need not be found to be ordered.
    if (value->user_held() && !options.intercepted && !options.eager) {
      GW_RETURN_IF_ERROR(IsDense(value->dtype()) ? value->FindMemory().status()
                                                 : value->ExposeParts());
    }
    if (!value->device().is_gpu() || !plugin.takes_stream()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(value->Track(nullptr));
    if (value->intercepted_) return absl::OkStatus();
    const Device device = value->device();
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, plugin.host().devices->StreamOf(device, options));
    GW_ASSIGN_OR_RETURN(Ref<Event> queued, plugin.FenceInto(*stream));
    Allocation& memory = *value->tracker()->allocation();
    memory.RecordForeignUse(std::move(queued));
    if (!plugin.immutable()) plugin.lender().FollowUsers(memory, device, Access::kWrite);
    return absl::OkStatus();
  }();
  if (status.ok()) return value;
  value->handle_ = nullptr;
  return status;
}

[[gnu::flatten, gnu::noinline]] absl::StatusOr<Ref<LegacyValue>> LegacyValue::Wrap(
    PluginRef plugin, const DenseTensor& tensor, const ConversionContext& context) {
  const Device device = context.device();
  const Buffer& buffer = *tensor.buffer();
  // A framework's own device keeps Gangway's order, so it needs no wait.
  if (device.is_host() || (device.is_gpu() && !plugin->takes_stream())) {
    // Getting the memory back from a hidden stream takes a wait as well.
    if (device.is_gpu() && buffer.size() != 0)
      GW_RETURN_IF_ERROR(context.CheckHostSyncAllowed(Trusted()));
    GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kRead));
  }
  GW_ASSIGN_OR_RETURN(gw_handle * handle, plugin->Wrap(tensor, device));
  auto value = Ref<LegacyValue>::Adopt(new LegacyValue(std::move(plugin), handle));
  const bool immutable = value->plugin().immutable();
  if (immutable && value->plugin().takes_stream()) [[unlikely]] {
    GW_RETURN_IF_ERROR(value->Inspect());
    GW_RETURN_IF_ERROR(value->FindMemory().status());
    return value;
  }
  if (!immutable) {
    // Nobody else has it yet.
    value->allocation_ = buffer.allocation();
    const DenseTensor& memory = value->found_memory_.emplace(tensor);
    value->memory_.store(&memory, std::memory_order_relaxed);
    value->storage_id_.store(kNotAsked, std::memory_order_relaxed);
    value->Describe(tensor.dtype(), device, memory.shape(), tensor.size_bytes());
    return value;
  }
  const absl::Span<int64_t> shape = value->RoomFor(tensor.shape().size());
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = tensor.shape()[dim];
  value->Describe(tensor.dtype(), device, shape, tensor.size_bytes());
  // On the host, the rare wrapper that comes back is found by its address. On a GPU, asking for
  // that would wait for the device.
  if (device.is_gpu() && tensor.layout().is_compact()) {
    value->allocation_ = tensor.buffer()->allocation();
    value->wrapped_offset_ = tensor.byte_offset();
  }
  return value;
}

[[gnu::flatten]] LegacyValue::~LegacyValue() {
  if (handle_ == nullptr || (device().is_gpu() && plugin_->inherited())) return;
  plugin_->table().release(plugin_->legacy(), handle_);
}

absl::Span<int64_t> LegacyValue::RoomFor(size_t rank) {
  if (rank <= few_dims_.size()) [[likely]] {
    return {few_dims_.data(), rank};
  }
  many_dims_ = std::make_unique<int64_t[]>(rank);
  return {many_dims_.get(), rank};
}

[[gnu::noinline]] absl::Status LegacyValue::InspectHighRank(gw_tensor_info& info) {
  const int32_t rank = info.rank;
  if (rank < 0 || rank > UINT16_MAX) return plugin_->Broken(InvalidArgument("its rank is ", rank));
  info = {.struct_size = sizeof(info), .shape_capacity = rank, .shape = RoomFor(rank).data()};
  GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::inspect, handle_, &info));
  if (info.rank == rank) return absl::OkStatus();
  return plugin_->Broken(InvalidArgument("its rank was ", rank, " and then ", info.rank));
}

[[gnu::noinline]] absl::Status LegacyValue::AskStorageId() {
  gw_tensor_info info = {.struct_size = sizeof(info)};
  GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::inspect, handle_, &info));
  storage_id_.store(info.storage_id, std::memory_order_relaxed);
  return absl::OkStatus();
}

[[gnu::flatten, gnu::noinline]] absl::Status LegacyValue::Inspect() {
  gw_tensor_info info = {
      .struct_size = sizeof(info), .shape_capacity = kInlineRank, .shape = few_dims_.data()};
  GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::inspect, handle_, &info));
  if (info.rank < 0 || info.rank > kInlineRank) [[unlikely]] {
    GW_RETURN_IF_ERROR(InspectHighRank(info));
  }
  const Dims dims(many_dims_ ? many_dims_.get() : few_dims_.data(), info.rank);
  flags_ = info.flags;
  storage_id_.store(plugin_->immutable() ? 0 : info.storage_id, std::memory_order_relaxed);
  GW_ASSIGN_OR_RETURN(const Device where, FromDLDevice(info.device));
  GW_RETURN_IF_ERROR(plugin_->host().devices->Check(where));
  if (where.is_added() && plugin_->table().front_end == nullptr) [[unlikely]] {
    return plugin_->Broken(InvalidArgument("it is on ", where));
  }
  DType held = info.form == GW_FORM_STRINGS ? DType::kString : DType::kOpaque;
  if (info.form == GW_FORM_DENSE) {
    GW_ASSIGN_OR_RETURN(held, FromDLDataType(info.dtype));
  }
  if (held != DType::kOpaque && std::ranges::any_of(dims, [](int64_t size) { return size < 0; }))
    return plugin_->Broken(InvalidArgument("its shape is ", ToString(dims)));
  Describe(held, where, dims, DenseSizeBytes(held, dims));
  return absl::OkStatus();
}

absl::StatusOr<Ref<TensorBox>> LegacyValue::Changed() {
  if (!user_held()) return Ref<TensorBox>();
  GW_ASSIGN_OR_RETURN(const AnyTensor now, Refresh(as_tensor_));
  return now.shape() == shape() && now.dtype() == dtype() ? Ref<TensorBox>()
                                                          : Ref<TensorBox>::Share(&now.box());
}

[[gnu::noinline]] absl::StatusOr<Ref<LegacyValue>> LegacyValue::Reinspect() const {
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> fresh,
                      Take(plugin_, plugin_->table().retain(plugin_->legacy(), handle_)));
  if (user_held()) fresh->MarkUserHeld();
  fresh->stand_in_ = stand_in_;
  fresh->exposed_parts_ = exposed_parts_;
  fresh->intercepted_ = intercepted_;
  if (intercepted_) fresh->stream_ = stream_;
  return fresh;
}

[[gnu::noinline]] absl::StatusOr<std::vector<Ref<LegacyValue>>> LegacyValue::Parts() const {
  std::vector<Ref<LegacyValue>> parts;
  if (!has_parts()) return parts;
  Values values;
  AbiResults results(values);
  absl::Status status = plugin_->Call(&gw_plugin::parts, handle_, results.sink());
  status.Update(results.Take(*plugin_));
  GW_RETURN_IF_ERROR(status);
  for (AbiResults::Tensor& part : results.tensors) {
    if (!IsDense(part.value->dtype())) continue;
    part.value->MarkUserHeld();
    parts.push_back(std::move(part.value));
  }
  return parts;
}

[[gnu::noinline]] absl::StatusOr<AnyTensor> Refresh(AnyTensor tensor) {
  if (!MayHaveChanged(tensor.box())) return tensor;
  const LegacyValue* value = AsLegacy(tensor);
  if (!value->user_held()) {
    if (!value->lazy()) return OnDevice(*value->memory(), value->device());
    return FailedPrecondition("a resize has moved the base of the lazy view ", tensor.Describe(),
                              " to other memory. Take the view again.");
  }
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> fresh, value->Reinspect());
  const DenseTensor* before = value->memory();
  bool same = IsDense(fresh->dtype()) && fresh->lazy() == value->lazy() &&
              fresh->requires_grad() == value->requires_grad();
  if (before != nullptr && IsDense(fresh->dtype())) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* now, fresh->FindMemory(before->buffer()));
    same = same && now->buffer() == before->buffer() && SameElements(*now, *before);
  } else {
    // It has been inspected, since a wrapper knows its memory.
    same = same && fresh->dtype() == value->dtype() && fresh->device() == value->device() &&
           SameDims(fresh->shape(), value->shape()) && fresh->storage_id() == value->storage_id();
  }
  if (same) return tensor;
  return AnyTensor(LegacyTensor(std::move(fresh)));
}

}  // namespace gangway::internal
