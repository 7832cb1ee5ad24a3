#include "legacy_value.h"

#include <algorithm>
#include <array>

#include "abi_call.h"
#include "host_runtime/src/blocking.h"
#include "lender.h"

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

class StreamOrderedView final : public OneShotAllocator<ViewOwner> {
 public:
  using OneShotAllocator::OneShotAllocator;
  bool stream_ordered() const override { return true; }
};

// Whether an immutable value, other than a cached form, is made of the writable buffer's bytes.
bool IsHeld(const Buffer& buffer) {
  if (buffer.read_only() || buffer.size() == 0 || !buffer.allocation()->frozen()) return false;
  buffer.form_holders().DropAll();
  return buffer.allocation()->frozen();
}

absl::Status CannotBorrowHeld() {
  return FailedPrecondition(
      "an immutable runtime still holds this tensor's bytes, and it cannot be shared "
      "copy-on-write. Drop that runtime's value first, or borrow a copy.");
}

}  // namespace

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
    if (options.intercepted) value->KeepInOrderOf(options.stream, /*intercepted=*/true);
    if (!plugin.immutable()) {
      value->MarkVolatile();
      if (IsDense(value->dtype())) {
        GW_RETURN_IF_ERROR(value->FindHome().status());
        value->Expose(options.intercepted);
      } else if (value->has_parts() && !options.intercepted) {
        GW_RETURN_IF_ERROR(value->ExposeParts());
      }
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

[[gnu::noinline]] absl::StatusOr<Ref<LegacyValue>> LegacyValue::Wrap(
    Plugin& plugin, const DenseTensor& tensor, const ConversionContext& context) {
  const Device device = context.device();
  const Buffer& buffer = *tensor.buffer();
  if (!device.is_gpu() || !plugin.takes_stream()) {
    // Getting the memory back from a hidden stream takes a wait as well.
    if (device.is_gpu() && buffer.size() != 0)
      GW_RETURN_IF_ERROR(context.CheckHostSyncAllowed(Trusted()));
    GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kRead));
  }
  GW_ASSIGN_OR_RETURN(gw_handle * handle, plugin.Wrap(tensor, device));
  return TakeWrapper(plugin, handle, tensor, device);
}

absl::StatusOr<Ref<LegacyValue>> LegacyValue::TakeWrapper(PluginRef plugin, gw_handle* handle,
                                                          const DenseTensor& tensor,
                                                          Device device) {
  const bool immutable = plugin->immutable();
  if (!immutable || plugin->takes_stream()) {
    absl::StatusOr<Ref<LegacyValue>> value = Take(std::move(plugin), handle);
    if (!value.ok()) [[unlikely]] {
      return value;
    }
    if (!immutable) {
      (*value)->SetHome(tensor);
    } else if (absl::Status found = (*value)->FindHome().status(); !found.ok()) {
      value = std::move(found);
    }
    return value;
  }
  auto value = Ref<LegacyValue>::Adopt(new LegacyValue(std::move(plugin), handle));
  const absl::Span<int64_t> shape = value->RoomFor(tensor.shape().size());
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = tensor.shape()[dim];
  value->Describe(tensor.dtype(), device, shape, tensor.size_bytes());
  // On the host, the rare wrapper that comes home is found by its address. On a GPU, asking for
  // that would wait for the device.
  if (device.is_gpu() && tensor.layout().is_compact()) {
    value->allocation_ = tensor.buffer()->allocation();
    value->wrapped_offset_ = tensor.byte_offset();
  }
  return value;
}

LegacyValue::~LegacyValue() {
  if (handle_ == nullptr || (device().is_gpu() && plugin_->inherited())) return;
  plugin_->table().release(plugin_->legacy(), handle_);
}

Ref<LegacyValue> LegacyValue::TryTakeFresh(PluginRef plugin, gw_handle* handle) {
  const Plugin& maker = *plugin;
  auto value = Ref<LegacyValue>::Adopt(new LegacyValue(std::move(plugin), nullptr));
  gw_tensor_info info = {
      .struct_size = sizeof(info), .shape_capacity = kInlineRank, .shape = value->few_dims_.data()};
  if (!maker.Try(&gw_plugin::inspect, handle, &info) || info.form != GW_FORM_DENSE ||
      info.device.device_type != kDLCPU || info.rank < 0 || info.rank > kInlineRank ||
      (!maker.immutable() && (info.flags & GW_TENSOR_UNALIASED) == 0)) [[unlikely]] {
    return nullptr;
  }
  const std::optional<DType> dtype = DTypeFromDLPack(info.dtype);
  const Dims shape(info.shape, info.rank);
  size_t bits = info.dtype.bits;
  bool valid = dtype.has_value();
  for (const int64_t size : shape) valid &= !__builtin_mul_overflow(bits, size, &bits) && size >= 0;
  if (!valid || bits % 8 != 0) [[unlikely]] {
    return nullptr;
  }
  value->Describe(*dtype, Device::Cpu(), shape, bits / 8);
  value->flags_ = info.flags;
  value->storage_id_ = maker.immutable() ? 0 : info.storage_id;
  value->handle_ = handle;
  return value;
}

absl::Span<int64_t> LegacyValue::RoomFor(size_t rank) {
  if (rank <= few_dims_.size()) [[likely]] {
    return {few_dims_.data(), rank};
  }
  many_dims_ = std::make_unique<int64_t[]>(rank);
  return {many_dims_.get(), rank};
}

absl::Status LegacyValue::Inspect() {
  gw_tensor_info info = {
      .struct_size = sizeof(info), .shape_capacity = kInlineRank, .shape = few_dims_.data()};
  GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::inspect, handle_, &info));
  const int32_t rank = info.rank;
  if (rank < 0 || rank > UINT16_MAX) return plugin_->Broken(InvalidArgument("its rank is ", rank));
  const absl::Span<int64_t> dims = RoomFor(rank);
  if (rank > kInlineRank) [[unlikely]] {
    info = {.struct_size = sizeof(info), .shape_capacity = rank, .shape = dims.data()};
    GW_RETURN_IF_ERROR(plugin_->Call(&gw_plugin::inspect, handle_, &info));
    if (info.rank != rank)
      return plugin_->Broken(InvalidArgument("its rank was ", rank, " and then ", info.rank));
  }
  flags_ = info.flags;
  storage_id_ = plugin_->immutable() ? 0 : info.storage_id;
  GW_ASSIGN_OR_RETURN(const Device where, FromDLDevice(info.device));
  if (where.is_gpu()) GW_RETURN_IF_ERROR(plugin_->host().devices->Check(where));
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

absl::StatusOr<DenseTensor> LegacyValue::View(const Ref<Buffer>& alias) const {
  if (shape().size() > Layout::kMaxRank) {
    return InvalidArgument("a dense tensor has a rank of at most ", Layout::kMaxRank,
                           ". Reshape it first.");
  }
  absl::InlinedVector<int64_t, 10> dims(2 * shape().size());
  gw_memory memory = {.struct_size = sizeof(memory)};
  memory.tensor.shape = dims.data();
  memory.tensor.strides = dims.data() + shape().size();
  GW_RETURN_IF_ERROR(device().is_gpu() ? ViewOnGpu(memory)
                                       : plugin_->Call(&gw_plugin::view, handle_, &memory));
  ViewOwner owner = {plugin_, ForeignOwner(memory.owner)};

  GW_RETURN_IF_ERROR(plugin_->CheckView(memory.tensor, dtype(), shape().size(), device()));
  const AddressRange allocation(memory.tensor.data, memory.allocation_size);
  absl::StatusOr<Layout> layout = Layout::Strided({dims.data(), shape().size()},
                                                  {dims.data() + shape().size(), shape().size()});
  if (!layout.ok()) return plugin_->Broken(layout.status());
  const absl::StatusOr<AddressRange> span = SpanOf(memory.tensor, dtype(), *layout);
  if (!span.ok()) return plugin_->Broken(span.status());
  const bool empty = span->begin == span->end;
  if (layout->shape() != shape() || allocation.end < allocation.begin ||
      (!empty && !allocation.Contains(*span))) [[unlikely]] {
    return plugin_->Broken(InvalidArgument(
        "its view of ", dtype(), ToString(shape()), " has shape ", ToString(layout->shape()),
        " in an allocation of ", memory.allocation_size, " bytes"));
  }

  // Memory that Gangway knows already keeps its buffer, so that wrappers do not pile up.
  // But one that has become copy-on-write leaves it, or a write would reach its clones.
  const bool read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  const bool in_alias = alias && RangeOf(*alias->allocation()).Contains(empty ? allocation : *span);
  Ref<Buffer> buffer;
  if (plugin_->immutable()) {
    if (Ref<Allocation> lent = plugin_->lender().Find(*span))
      buffer = Buffer::Frozen(std::move(lent));
  } else if (in_alias && (alias->read_only() == read_only || !is_volatile())) {
    buffer = alias;
  } else if (is_volatile() && !read_only) {
    buffer = plugin_->host().exposed->Find(allocation);
  }
  if (!buffer) [[likely]] {
    MemoryInfo info;
    if (intercepted_) {
      info = {device(), MemoryKind::kDevice};
    } else if (device().is_gpu()) {
      GW_ASSIGN_OR_RETURN(info, LocateOnGpu(*plugin_, device(), *span));
    }
    info.read_only =
        plugin_->immutable() || read_only || (alias && alias->read_only() && !is_volatile());
    void* const data = memory.tensor.data;
    const size_t size = memory.allocation_size;
    GW_ASSIGN_OR_RETURN(
        buffer, stream_ ? Buffer::Allocate(
                              size, MakeRef<StreamOrderedView>(data, size, std::move(owner), info),
                              stream_.get())
                        : Buffer::Adopt(data, size, std::move(owner), info));
    buffer->allocation()->set_exposed(false);  // only Gangway holds the handle
  }
  // A lazy value cannot be made again from its home, so its memory has to stay where it is.
  if (lazy() && !buffer->read_only()) buffer->allocation()->set_exposed(true);
  const size_t offset =
      allocation.begin + memory.tensor.byte_offset - RangeOf(*buffer->allocation()).begin;
  const size_t inside = empty ? std::min(offset, buffer->size()) : offset;
  return DenseTensor::Create(std::move(buffer), dtype(), *std::move(layout), inside);
}

bool LegacyValue::NeedsWait() const {
  return device().is_gpu() && !plugin_->takes_stream() && !wrapped_offset_ && home() == nullptr;
}

[[gnu::noinline]] absl::StatusOr<const DenseTensor*> LegacyValue::FindHome(
    const Ref<Buffer>& alias) {
  if (home() != nullptr) return home();
  if (!IsDense(dtype())) return InvalidArgument("a value of dtype ", dtype(), " has no dense form");
  if (wrapped_offset_) [[unlikely]] {
    GW_ASSIGN_OR_RETURN(DenseTensor frozen,
                        DenseTensor::Create(Buffer::Frozen(allocation_), dtype(),
                                            *Layout::Compact(shape()), *wrapped_offset_));
    SetHome(std::move(frozen));
  } else {
    absl::StatusOr<DenseTensor> viewed = View(alias);
    GW_RETURN_IF_ERROR(viewed.status());
    SetHome(*std::move(viewed));
  }
  return home();
}

void LegacyValue::PublishHome(const DenseTensor& home) {
  if (Storage* claimed = storage_.Get()) home.buffer()->storage().Offer(claimed);
  if (!wrapped_offset_) allocation_ = home.buffer()->allocation();
  has_home_.store(true, std::memory_order_release);
}

absl::Status LegacyValue::Rehouse(const DenseTensor& before, Access elements) {
  const Ref<Buffer>& buffer = before.buffer();
  GW_ASSIGN_OR_RETURN(DenseTensor viewed, View(buffer));
  const Ref<Allocation>& memory = viewed.buffer()->allocation();
  // The framework's users follow their own tensor's storage.
  if (elements == Access::kWrite && viewed.buffer() != buffer && buffer->allocation()->exposed() &&
      buffer->size() != 0 && !is_volatile()) {
    return Outgrown(before, shape());
  }
  // An exposed buffer may be larger than the storage, and start before it.
  const bool same_bytes = buffer->allocation()->exposed()
                              ? memory->size() > buffer->size() && !memory->exposed() &&
                                    viewed.byte_offset() == before.byte_offset()
                              : memory->size() >= buffer->size();
  if (viewed.buffer() != buffer && same_bytes && viewed.device() == buffer->device()) {
    plugin_->host().exposed->Move(*buffer, memory);
    if (is_volatile()) plugin_->host().exposed->Add(buffer);
    if (lazy()) memory->set_exposed(true);
    GW_ASSIGN_OR_RETURN(
        viewed, DenseTensor::Create(buffer, dtype(), viewed.layout(), viewed.byte_offset()));
  }
  SetHome(std::move(viewed));
  return absl::OkStatus();
}

void LegacyValue::KeepInOrderOf(const Ref<Stream>& stream, bool intercepted) {
  if (!stream || stream->device() != device()) return;
  stream_ = stream;
  intercepted_ = intercepted;
}

absl::Status LegacyValue::Track(const Ref<Event>& produced, const Ref<Buffer>& alias) {
  if (IsDense(dtype())) {
    GW_RETURN_IF_ERROR(FindHome(alias).status());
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
  if (!plugin_->immutable() && IsDense(dtype()) && !NeedsWait()) FindHome().IgnoreError();
  MemoryTraits traits =
      home() != nullptr ? MemoryTraits::Of(*home()) : MemoryTraits::Fresh(device());
  traits.read_only |= plugin_->immutable();
  traits.lazy = lazy();
  traits.host_resident = (flags_ & GW_TENSOR_HOST_RESIDENT) != 0;
  return traits;
}

Storage* LegacyValue::storage(Sequencer* sequencer) {
  // Only making a storage has to keep a home from appearing meanwhile.
  if (sequencer == nullptr)
    return (home() != nullptr ? home()->buffer()->storage() : storage_).Get();
  const std::lock_guard lock(mutex_);
  return (home_ ? home_->buffer()->storage() : storage_).Get(sequencer);
}

absl::StatusOr<Ref<TensorBox>> LegacyValue::Changed() {
  if (!is_volatile()) return Ref<TensorBox>();
  GW_ASSIGN_OR_RETURN(const AnyTensor now, Refresh(as_tensor_));
  return now.shape() == shape() && now.dtype() == dtype() ? Ref<TensorBox>()
                                                          : Ref<TensorBox>::Share(&now.box());
}

absl::StatusOr<Ref<LegacyValue>> LegacyValue::Reinspect() const {
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> fresh,
                      Take(plugin_, plugin_->table().retain(plugin_->legacy(), handle_)));
  if (is_volatile()) fresh->MarkVolatile();
  fresh->stand_in_ = stand_in_;
  fresh->exposed_parts_ = exposed_parts_;
  if (intercepted_) fresh->KeepInOrderOf(stream_, /*intercepted=*/true);
  return fresh;
}

absl::StatusOr<std::vector<Ref<LegacyValue>>> LegacyValue::Parts() const {
  std::vector<Ref<LegacyValue>> parts;
  if (!has_parts()) return parts;
  Values values;
  AbiResults results(values);
  absl::Status status = plugin_->Call(&gw_plugin::parts, handle_, results.sink());
  status.Update(results.Take(*plugin_));
  GW_RETURN_IF_ERROR(status);
  for (AbiResults::Tensor& part : results.tensors) {
    if (!IsDense(part.value->dtype())) continue;
    part.value->MarkVolatile();
    parts.push_back(std::move(part.value));
  }
  return parts;
}

absl::Status LegacyValue::ExposeParts() {
  GW_ASSIGN_OR_RETURN(const auto parts, Parts());
  exposed_parts_ = std::make_shared<std::vector<Ref<Buffer>>>();
  for (const Ref<LegacyValue>& part : parts) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindHome());
    plugin_->host().exposed->AddPart(exposed_parts_->emplace_back(memory->buffer()), storage_);
  }
  return absl::OkStatus();
}

absl::StatusOr<gw_handle*> LegacyValue::CopyOnWriteHandle() {
  if (lazy() || !plugin_->requirements().respects_read_only) return CannotBorrowHeld();
  GW_ASSIGN_OR_RETURN(const DenseTensor frozen,
                      DenseTensor::Create(Buffer::Frozen(allocation_), dtype(), home()->layout(),
                                          home()->byte_offset()));
  GW_ASSIGN_OR_RETURN(gw_handle * handle, plugin_->Wrap(frozen, device()));
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> wrapper, Take(plugin_, handle));
  const std::lock_guard lock(mutex_);
  if (!copy_on_write_) copy_on_write_ = std::move(wrapper);
  return copy_on_write_->handle();
}

absl::Status LegacyValue::OrderBorrower(gw_handle* lent, const CallOptions& options) {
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
  devices.gpu()->SettleReturned(device());
  return absl::OkStatus();
}

void LegacyValue::Expose(bool intercepted) {
  const Ref<Buffer>& buffer = home()->buffer();
  plugin_->host().exposed->Add(buffer);
  if (intercepted || intercepted_ || buffer->read_only()) return;
  if (device().is_gpu() && plugin_->takes_stream())
    plugin_->lender().FollowUsers(*buffer->allocation(), device(), Access::kWrite);
  if (WriteCounters::Reference counter = write_counter()) {
    const auto [begin, end] = OffsetsOf(*home());
    buffer->write_counters().Add(std::move(counter), plugin_->table().count_writes, begin, end);
  }
}

WriteCounters::Reference LegacyValue::write_counter() const {
  if (plugin_->table().write_counter == nullptr) return {nullptr, nullptr};
  const gw_owner counter = plugin_->table().write_counter(plugin_->legacy(), handle_);
  return {counter.context, counter.drop};
}

absl::Status LegacyValue::NoteWrite(const gw_thread_state* thread_state) const {
  if (!is_volatile() || plugin_->table().note_write == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_write, handle_, thread_state);
}

absl::Status LegacyValue::NoteBorrow(gw_handle* lent) const {
  if (plugin_->table().note_borrow == nullptr) return absl::OkStatus();
  return plugin_->Call(&gw_plugin::note_borrow, lent);
}

absl::StatusOr<void*> LegacyValue::Borrow(const CallOptions& options) {
  if (left_behind() && !is_volatile()) {
    return FailedPrecondition(
        "an op has moved this tensor to other memory. Get it again with Runtime::Get.");
  }
  gw_handle* lent = handle_;
  bool exposes = false;
  // The framework's users can reach a volatile value already.
  if (!plugin_->immutable() && IsDense(dtype())) {
    GW_ASSIGN_OR_RETURN(const DenseTensor* memory, FindHome());
    if (!is_volatile() && IsHeld(*memory->buffer())) {
      GW_ASSIGN_OR_RETURN(lent, CopyOnWriteHandle());
    } else {
      exposes = true;
    }
  } else if (!is_volatile()) {
    GW_ASSIGN_OR_RETURN(const auto parts, Parts());
    for (const Ref<LegacyValue>& part : parts) {
      GW_ASSIGN_OR_RETURN(const DenseTensor* memory, part->FindHome());
      if (IsHeld(*memory->buffer())) return CannotBorrowHeld();
    }
  }
  if (!plugin_->immutable() && lent == handle_) MarkVolatile();
  const bool on_stream = device().is_gpu() && plugin_->takes_stream();
  GW_RETURN_IF_ERROR(on_stream ? OrderBorrower(lent, options) : NoteBorrow(lent));
  if (exposes) Expose(options.intercepted);
  return lent;
}

absl::Status Outgrown(const DenseTensor& before, Dims shape) {
  return FailedPrecondition("it would resize ", before.dtype(), ToString(before.shape()), " to ",
                            ToString(shape),
                            ", which its memory has no room for, and that memory is shared with "
                            "someone who could not follow a move. Pass a tensor of that shape.");
}

absl::StatusOr<AnyTensor> Refresh(AnyTensor tensor) {
  const LegacyValue* value = AsLegacy(tensor);
  if (value == nullptr) return tensor;
  if (!value->is_volatile()) {
    if (!value->left_behind()) return tensor;
    if (!value->lazy()) return OnDevice(*value->home(), value->device());
    return FailedPrecondition("a resize has moved the base of the lazy view ", tensor.Describe(),
                              " to other memory. Take the view again.");
  }
  GW_ASSIGN_OR_RETURN(Ref<LegacyValue> fresh, value->Reinspect());
  if (IsDense(fresh->dtype())) {
    const Ref<Buffer> before = value->home() != nullptr ? value->home()->buffer() : nullptr;
    GW_ASSIGN_OR_RETURN(const DenseTensor* home, fresh->FindHome(before));
    if (home->buffer() != before) {
      fresh->Expose();
    } else if (SameElements(*home, *value->home()) && fresh->lazy() == value->lazy() &&
               fresh->requires_grad() == value->requires_grad()) {
      return tensor;
    }
  }
  return AnyTensor(LegacyTensor(std::move(fresh)));
}

}  // namespace gangway::internal
