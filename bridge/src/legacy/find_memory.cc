// Finds the memory of a legacy value, and gives it the buffer that Gangway knows that memory by.
#include <algorithm>

#include "host_runtime/internal/base/blocking.h"
#include "legacy_value.h"
#include "lender.h"
#include "llvm/ADT/SmallVector.h"

namespace gangway::internal {
namespace {

// The driver, not the plugin, has the last word on where GPU memory is.
[[gnu::noinline]] absl::StatusOr<MemoryInfo> LocateOnGpu(const Plugin& plugin, Device device,
                                                         AddressRange span) {
  if (span.begin == span.end) return MemoryInfo{device, MemoryKind::kDevice};
  absl::StatusOr<MemoryInfo> info = plugin.host().devices->gpu()->Locate(
      reinterpret_cast<void*>(span.begin), span.end - span.begin);
  if (info.ok() && info->device != device && info->kind != MemoryKind::kManaged) {
    return plugin.Broken(
        InvalidArgument("it says ", device, ", but the bytes are on ", info->device));
  }
  if (info.ok()) info->device = device;
  return info;
}

// Members are destroyed last to first, so the plugin outlives its memory.
struct ViewOwner {
  PluginRef plugin;
  ForeignOwner memory;
};

}  // namespace

void LegacyValue::SetMemory(DenseTensor&& dense) {
  const std::lock_guard lock(mutex_);
  if (found_memory_) return;
  const Buffer& buffer = *found_memory_.emplace(std::move(dense)).buffer();
  if (AccessOrder* claimed = own_order_.Get()) buffer.state().order.Offer(claimed);
  if (!wrapped_offset_) allocation_ = buffer.allocation();
  memory_.store(&*found_memory_, std::memory_order_release);
}

[[gnu::noinline]] absl::Status LegacyValue::ViewOnGpu(gw_memory& memory) const {
  std::optional<BlockingScope> blocking;
  if (NeedsWait()) blocking.emplace();
  if (intercepted_) return plugin_->Call(&gw_plugin::view, handle_, &memory);
  return plugin_->host().devices->Run(
      device(), [&] { return plugin_->Call(&gw_plugin::view, handle_, &memory); });
}

absl::StatusOr<Ref<Buffer>> LegacyValue::BufferFor(AddressRange range, AddressRange span,
                                                   bool read_only, const Ref<Buffer>& alias,
                                                   ForeignOwner& pin) const {
  // Memory that Gangway knows already keeps its buffer, so that wrappers do not pile up.
  // But one that has become copy-on-write leaves it, or a write would reach its clones.
  if (plugin_->immutable()) {
    if (Ref<Allocation> lent = plugin_->lender().Find(span))
      return BufferState::Frozen(std::move(lent));
  } else if (alias && (alias->read_only() == read_only || !user_held()) &&
             RangeOf(*alias->allocation()).Contains(span.begin == span.end ? range : span)) {
    return alias;
  } else if (user_held() && !read_only && !intercepted_) {
    if (Ref<Buffer> known = plugin_->host().exposed->Find(range)) return known;
  }

  MemoryInfo info;
  if (device().is_gpu()) [[unlikely]] {
    GW_ASSIGN_OR_RETURN(info, intercepted_ ? MemoryInfo{device(), MemoryKind::kDevice}
                                           : LocateOnGpu(*plugin_, device(), span));
  }
  info.read_only =
      plugin_->immutable() || read_only || (alias && alias->read_only() && !user_held());
  void* const data = reinterpret_cast<void*>(range.begin);
  const size_t size = range.end - range.begin;
  auto allocation = MakeRef<Allocation>(
      MakeRef<OneShotAllocator<ViewOwner>>(data, size, ViewOwner{plugin_, std::move(pin)}, info),
      Allocation::Source{.foreign = true, .stream_ordered = stream_ != nullptr}, data, size,
      stream_.get());
  allocation->set_exposed(intercepted_ && !info.read_only);  // else only Gangway has the handle
  return MakeRef<BufferState>(std::move(allocation), info.read_only);
}

absl::StatusOr<DenseTensor> LegacyValue::View(const Ref<Buffer>& alias) const {
  if (shape().size() > Layout::kMaxRank) {
    return InvalidArgument("a dense tensor has a rank of at most ", Layout::kMaxRank,
                           ". Reshape it first.");
  }
  llvm::SmallVector<int64_t, 10> dims;
  dims.resize_for_overwrite(2 * shape().size());
  gw_memory memory = {.struct_size = sizeof(memory)};
  memory.tensor.shape = dims.data();
  memory.tensor.strides = dims.data() + shape().size();
  // BufferFor then gives the alias, whatever the plugin says of its flags.
  if (alias && !plugin_->immutable() && !user_held()) {
    memory.kept_data = alias->data();
    memory.kept_size = alias->size();
  }
  GW_RETURN_IF_ERROR(device().is_gpu() ? ViewOnGpu(memory)
                                       : plugin_->Call(&gw_plugin::view, handle_, &memory));
  ForeignOwner pin(memory.owner);

  GW_RETURN_IF_ERROR(plugin_->CheckView(memory.tensor, dtype(), shape().size(), device()));
  const AddressRange allocation(memory.tensor.data, memory.allocation_size);
  absl::StatusOr<Layout> layout = Layout::Strided({dims.data(), shape().size()},
                                                  {dims.data() + shape().size(), shape().size()});
  if (!layout.ok()) return plugin_->Broken(layout.status());
  const absl::StatusOr<AddressRange> span = SpanOf(memory.tensor, dtype(), *layout);
  if (!span.ok()) return plugin_->Broken(span.status());
  const bool empty = span->begin == span->end;
  if (!SameDims(layout->shape(), shape()) || allocation.end < allocation.begin ||
      (!empty && !allocation.Contains(*span))) [[unlikely]] {
    return plugin_->Broken(InvalidArgument(
        "its view of ", dtype(), ToString(shape()), " has shape ", ToString(layout->shape()),
        " in an allocation of ", memory.allocation_size, " bytes"));
  }

  const bool read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  // See gw_framework_device.
  GW_ASSIGN_OR_RETURN(Ref<Buffer> buffer,
                      device().is_added()
                          ? Ref<Buffer>::Share(static_cast<Buffer*>(memory.owner.context))
                          : BufferFor(allocation, *span, read_only, alias, pin));
  // A lazy value cannot be made again from its memory, so that has to stay where it is.
  if (lazy() && !buffer->read_only()) buffer->allocation()->set_exposed(true);
  const size_t offset =
      allocation.begin + memory.tensor.byte_offset - RangeOf(*buffer->allocation()).begin;
  const size_t inside = empty ? std::min(offset, buffer->size()) : offset;
  return DenseTensor::Create(std::move(buffer), dtype(), *std::move(layout), inside);
}

bool LegacyValue::NeedsWait() const {
  return device().is_gpu() && !plugin_->takes_stream() && !wrapped_offset_ && memory() == nullptr;
}

[[gnu::flatten, gnu::noinline]] absl::Status LegacyValue::LookForMemory(const Ref<Buffer>& alias) {
  if (!IsDense(dtype())) return InvalidArgument("a value of dtype ", dtype(), " has no dense form");
  if (wrapped_offset_) [[unlikely]] {
    GW_ASSIGN_OR_RETURN(DenseTensor frozen,
                        DenseTensor::Create(BufferState::Frozen(allocation_), dtype(),
                                            *Layout::Compact(shape()), *wrapped_offset_));
    SetMemory(std::move(frozen));
  } else {
    absl::StatusOr<DenseTensor> viewed = View(alias);
    GW_RETURN_IF_ERROR(viewed.status());
    SetMemory(*std::move(viewed));
    if (user_held() && !intercepted_ && memory()->buffer() != alias) Expose();
  }
  return absl::OkStatus();
}

absl::Status LegacyValue::FollowReallocation(const DenseTensor& before, Access elements) {
  const Ref<Buffer>& buffer = before.buffer();
  GW_ASSIGN_OR_RETURN(DenseTensor viewed, View(buffer));
  const Ref<Allocation>& memory = viewed.buffer()->allocation();
  // The framework's users follow their own tensor's storage.
  if (elements == Access::kWrite && viewed.buffer() != buffer && buffer->allocation()->exposed() &&
      buffer->size() != 0 && !user_held()) {
    return Outgrown(before, shape());
  }
  // An exposed buffer may be larger than the storage, and start before it.
  const bool same_bytes = buffer->allocation()->exposed()
                              ? memory->size() > buffer->size() && !memory->exposed() &&
                                    viewed.byte_offset() == before.byte_offset()
                              : memory->size() >= buffer->size();
  if (viewed.buffer() != buffer && same_bytes && viewed.device() == buffer->device()) {
    plugin_->host().exposed->Move(*buffer, memory);
    if (user_held()) plugin_->host().exposed->Add(buffer);
    if (lazy()) memory->set_exposed(true);
    GW_ASSIGN_OR_RETURN(
        viewed, DenseTensor::Create(buffer, dtype(), viewed.layout(), viewed.byte_offset()));
  }
  SetMemory(std::move(viewed));
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status LegacyValue::Track(const Ref<Event>& produced,
                                                  const Ref<Buffer>& alias) {
  if (IsDense(dtype())) {
    GW_RETURN_IF_ERROR(FindMemory(alias).status());
  } else {
    GW_ASSIGN_OR_RETURN(Ref<LegacyValue> twin, Reinspect());
    GW_ASSIGN_OR_RETURN(
        stand_in_, Buffer::Adopt(nullptr, 0, std::move(twin), {device(), MemoryKind::kDevice}));
  }
  if (!produced || tracker() == alias.get()) return absl::OkStatus();
  Allocation& memory = *tracker()->allocation();
  // Only memory that nothing else has used is sure to have no work that this does not follow.
  const bool fresh = unaliased() && memory.kept_in_order_of(produced->stream());
  fresh ? memory.RecordUse(Access::kWrite, produced) : memory.RecordForeignUse(produced);
  return absl::OkStatus();
}

MemoryTraits LegacyValue::traits() {
  // In a mutable runtime it is cheap to look, and anything may be there.
  if (!plugin_->immutable() && IsDense(dtype()) && !NeedsWait()) FindMemory().IgnoreError();
  MemoryTraits traits =
      memory() != nullptr ? MemoryTraits::Of(*memory()) : MemoryTraits::Fresh(device());
  traits.read_only |= plugin_->immutable();
  traits.lazy = lazy();
  traits.host_resident = (flags_ & GW_TENSOR_HOST_RESIDENT) != 0;
  return traits;
}

// The lock keeps its memory from being found meanwhile.
AccessOrder* LegacyValue::MakeOrder(Sequencer& sequencer) {
  const std::lock_guard lock(mutex_);
  return (found_memory_ ? found_memory_->buffer()->state().order : own_order_).Get(&sequencer);
}

absl::Status Outgrown(const DenseTensor& before, Dims shape) {
  return FailedPrecondition("it would resize ", before.dtype(), ToString(before.shape()), " to ",
                            ToString(shape),
                            ", which its memory has no room for, and that memory is shared with "
                            "someone who could not follow a move. Pass a tensor of that shape.");
}

}  // namespace gangway::internal
