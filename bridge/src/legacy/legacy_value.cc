#include "legacy_value.h"

#include <algorithm>

#include "abi_call.h"
#include "host_runtime/internal/base/blocking.h"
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

// Whether an immutable value, other than a cached conversion, is made of the writable buffer's
// bytes.
bool IsHeld(const Buffer& buffer) {
  if (buffer.read_only() || buffer.size() == 0 || !buffer.allocation()->frozen()) return false;
  buffer.state().conversion_holders.DropAll();
  return buffer.allocation()->frozen();
}

absl::Status CannotBorrowHeld() {
  return FailedPrecondition(
      "an immutable runtime still holds this tensor's bytes, and it cannot be shared "
      "copy-on-write. Drop that runtime's value first, or borrow a copy.");
}

}  // namespace

void LegacyValue::SetMemory(DenseTensor&& dense) {
  const std::lock_guard lock(mutex_);
  if (found_memory_) return;
  const Buffer& buffer = *found_memory_.emplace(std::move(dense)).buffer();
  if (AccessOrder* claimed = own_order_.Get()) buffer.state().order.Offer(claimed);
  if (!wrapped_offset_) allocation_ = buffer.allocation();
  memory_.store(&*found_memory_, std::memory_order_release);
}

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

[[gnu::noinline]] absl::Status LegacyValue::ExposeParts() {
  GW_ASSIGN_OR_RETURN(const auto parts, Parts());
  exposed_parts_ = std::make_shared<std::vector<Ref<Buffer>>>();
  for (const Ref<LegacyValue>& part : parts) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
    plugin_->host().exposed->AddPart(exposed_parts_->emplace_back(memory->buffer()), own_order_);
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::StatusOr<gw_handle*> LegacyValue::CopyOnWriteHandle() {
  if (lazy() || !plugin_->requirements().respects_read_only) return CannotBorrowHeld();
  GW_ASSIGN_OR_RETURN(const DenseTensor frozen,
                      DenseTensor::Create(BufferState::Frozen(allocation_), dtype(),
                                          memory()->layout(), memory()->byte_offset()));
  GW_ASSIGN_OR_RETURN(gw_handle * handle, plugin_->Wrap(frozen, device()));
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> wrapper, Take(plugin_, handle));
  const std::lock_guard lock(mutex_);
  if (!copy_on_write_) copy_on_write_ = std::move(wrapper);
  return copy_on_write_->handle();
}

[[gnu::noinline]] absl::Status LegacyValue::OrderBorrower(gw_handle* lent,
                                                          const CallOptions& options) {
  Devices& devices = *plugin_->host().devices;
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, devices.StreamOf(device(), options));
  Allocation& memory = *tracker()->allocation();
  const Access access = tracker()->read_only() ? Access::kRead : Access::kWrite;
  if (options.intercepted && (intercepted_ || memory.kept_in_order_of(*stream))) {
    if (access == Access::kRead) GW_RETURN_IF_ERROR(NoteBorrow(lent));
    return stream->Run([&]() -> absl::Status {
      GW_ASSIGN_OR_RETURN(const Events conflicts, memory.Conflicts(access, stream.get()));
      for (const Ref<Event>& conflict : conflicts) GW_RETURN_IF_ERROR(stream->WaitFor(*conflict));
      return absl::OkStatus();
    });
  }
  const auto follow = [&] {
    GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::follow, ToDLDevice(device()), stream->native()));
    return NoteBorrow(lent);
  };
  GW_RETURN_IF_ERROR(stream->Submit({{tracker(), access}}, follow).status());
  memory.MarkBorrowed();
  plugin_->lender().FollowUsers(memory, device(), access);
  devices.gpu()->FenceReturned(device());
  return absl::OkStatus();
}

[[gnu::noinline]] void LegacyValue::Expose() {
  const Ref<Buffer>& buffer = memory()->buffer();
  plugin_->host().exposed->Add(buffer);
  if (buffer->read_only()) return;
  if (device().is_gpu() && plugin_->takes_stream())
    plugin_->lender().FollowUsers(*buffer->allocation(), device(), Access::kWrite);
  if (WriteCounters::Reference counter = write_counter()) {
    const auto [begin, end] = OffsetsOf(*memory());
    buffer->state().write_counters.Add(std::move(counter), plugin_->table().count_writes, begin,
                                       end);
  }
}

WriteCounters::Reference LegacyValue::write_counter() const {
  if (plugin_->table().write_counter == nullptr) return {nullptr, nullptr};
  const gw_owner counter = plugin_->table().write_counter(plugin_->legacy(), handle_);
  return {counter.context, counter.drop};
}

absl::Status LegacyValue::NoteWrite(const gw_thread_state* thread_state) const {
  if (!user_held() || plugin_->table().note_write == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_write, handle_, thread_state);
}

absl::Status LegacyValue::NoteBorrow(gw_handle* lent) const {
  if (plugin_->table().note_borrow == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_borrow, lent);
}

absl::StatusOr<void*> LegacyValue::Borrow(const CallOptions& options) {
  if (left_behind() && !user_held()) {
    return FailedPrecondition(
        "an op has moved this tensor to other memory. Get it again with Runtime::Get.");
  }
  gw_handle* lent = handle_;
  bool exposes = false;
  // The framework's users can reach a user-held value already.
  if (!plugin_->immutable() && IsDense(dtype()) && (memory() != nullptr || !user_held())) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, FindMemory());
    if (!user_held() && IsHeld(*memory->buffer())) {
      GW_ASSIGN_OR_RETURN(lent, CopyOnWriteHandle());
    } else {
      exposes = true;
    }
  } else if (!user_held()) {
    GW_ASSIGN_OR_RETURN(const auto parts, Parts());
    for (const Ref<LegacyValue>& part : parts) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindMemory());
      if (IsHeld(*memory->buffer())) return CannotBorrowHeld();
    }
  }
  if (!plugin_->immutable() && lent == handle_) MarkUserHeld();
  const bool on_stream = device().is_gpu() && plugin_->takes_stream();
  GW_RETURN_IF_ERROR(on_stream ? OrderBorrower(lent, options) : NoteBorrow(lent));
  if (exposes && options.intercepted) {
    memory()->buffer()->allocation()->set_exposed(true);
    memory()->buffer()->state().conversion_holders.DropAll();
  } else if (exposes) {
    Expose();
  }
  return lent;
}

absl::Status Outgrown(const DenseTensor& before, Dims shape) {
  return FailedPrecondition("it would resize ", before.dtype(), ToString(before.shape()), " to ",
                            ToString(shape),
                            ", which its memory has no room for, and that memory is shared with "
                            "someone who could not follow a move. Pass a tensor of that shape.");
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
