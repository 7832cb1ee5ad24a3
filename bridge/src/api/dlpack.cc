// Imports and exports DLPack tensors.
#include "bridge/internal/front_end.h"
#include "bridge/src/dispatch/core.h"
#include "bridge/src/handlers/convert.h"

namespace gangway {
namespace internal {
namespace {

struct CallDeleter {
  void operator()(DLManagedTensorVersioned* tensor) const { DeleteDLPack(tensor); }
};
using Imported = std::unique_ptr<DLManagedTensorVersioned, CallDeleter>;

// Someone who works on `stream`, or if that is null on any stream of the device.
absl::StatusOr<Allocation::Outsider> OutsiderOn(Core& core, Device device,
                                                const Ref<Stream>& stream, Access access) {
  if (stream) {
    const auto mark = [stream](const Stream* consumer) -> absl::StatusOr<Ref<Event>> {
      return consumer == stream.get() ? Ref<Event>() : stream->Record();
    };
    const auto follow = [stream](Stream& ours) -> absl::Status {
      GW_ASSIGN_OR_RETURN(const Ref<Event> queued, ours.Record());
      return stream->WaitFor(*queued);
    };
    return Allocation::Outsider{stream.get(), access, mark, follow};
  }
  GW_ASSIGN_OR_RETURN(const Ref<DeviceFence> fence, core.gpu()->Fence(device));
  const auto count_wait = [blocks = fence->blocks(), keep_row = core.host.ledger,
                           row = &core.rows.wait, may_wait = core.policy.allow_host_syncs] {
    if (blocks && !may_wait) {
      return FailedPrecondition(
          "before CUDA 12.5 the host has to wait for whoever shares a tensor by DLPack, and this "
          "runtime forbids that. Set Policy::allow_host_syncs, or update the driver.");
    }
    if (blocks) row->RecordHostSync(nullptr);
    return absl::OkStatus();
  };
  const auto mark = [fence, count_wait](const Stream* /*consumer*/) -> absl::StatusOr<Ref<Event>> {
    GW_RETURN_IF_ERROR(count_wait());
    return fence->Record();
  };
  const auto follow = [fence, count_wait](Stream& ours) {
    GW_RETURN_IF_ERROR(count_wait());
    return fence->Follow(ours);
  };
  return Allocation::Outsider{fence.get(), access, mark, follow};
}

struct Exported {
  static void Delete(DLManagedTensorVersioned* managed) {
    const std::unique_ptr<Exported> self(static_cast<Exported*>(managed->manager_ctx));
    if (self->gpu) self->EndDeviceUse();
    if (!self->tensor.read_only() && !self->freeze.allocation()) self->allocation->EndExport();
  }

  // `stream` is the one that the consumer works on, or null if that is not known.
  absl::Status BeginDeviceUse(Core& core, const Ref<Stream>& stream, Access access) {
    GW_ASSIGN_OR_RETURN(auto consumer, OutsiderOn(core, device, stream, access));
    gpu = Ref<GpuBackend>::Share(core.gpu());
    consumer_key = std::make_shared<char>();
    consumer.key = consumer_key.get();
    allocation->AddOutsider(std::move(consumer));
    return absl::OkStatus();
  }

  // Whatever stream it named, the consumer may have used others. This may be a CUDA host function,
  // so the Gpu, whose destructor blocks, is dropped elsewhere.
  void EndDeviceUse() {
    GpuBackend& backend = *gpu;
    backend.TakeBack(device, allocation, consumer_key);
    backend.Defer([last = std::move(gpu)] {});
  }

  DenseTensor tensor;
  Device device;
  Ref<Allocation> allocation = tensor.buffer()->allocation();  // a resize moves the buffer on
  Ref<GpuBackend> gpu;  // null unless the consumer has GPU memory to use
  std::shared_ptr<void> consumer_key;
  Freeze freeze;  // for an immutable consumer
  DLManagedTensorVersioned managed;
};

// Gives a DLPack tensor the other kind of header. The new one owns the old.
template <typename Outer, typename Inner>
void DeleteReheaded(Outer* outer) {
  auto* inner = static_cast<Inner*>(outer->manager_ctx);
  delete outer;
  if (inner->deleter != nullptr) inner->deleter(inner);
}
template <typename Outer, typename Inner>
Outer* Rehead(Inner* inner) {
  auto* outer = new Outer{};
  outer->dl_tensor = inner->dl_tensor;
  outer->manager_ctx = inner;
  outer->deleter = &DeleteReheaded<Outer, Inner>;
  return outer;
}

DLManagedTensorVersioned* AddVersion(DLManagedTensor* tensor) {
  if (tensor == nullptr) return nullptr;
  if (tensor->deleter != &DeleteReheaded<DLManagedTensor, DLManagedTensorVersioned>) {
    auto* versioned = Rehead<DLManagedTensorVersioned>(tensor);
    versioned->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    // It may be an immutable value, such as a constant that TensorFlow gives out again.
    versioned->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    return versioned;
  }
  const std::unique_ptr<DLManagedTensor> own(tensor);
  auto* versioned = static_cast<DLManagedTensorVersioned*>(own->manager_ctx);
  versioned->dl_tensor = own->dl_tensor;
  return versioned;
}

// The driver, not the label, has the last word on where GPU memory is.
absl::StatusOr<MemoryInfo> LocateImport(Core& core, DLDevice label, Device device,
                                        AddressRange span) {
  GW_RETURN_IF_ERROR(core.host.devices->Check(device));
  if (span.begin == span.end)
    return MemoryInfo{device, device.is_gpu() ? MemoryKind::kDevice : MemoryKind::kPageable};
  if (label.device_type == kDLCPU || core.gpu() == nullptr) return MemoryInfo{};
  GW_ASSIGN_OR_RETURN(MemoryInfo info, core.gpu()->Locate(reinterpret_cast<void*>(span.begin),
                                                          span.end - span.begin));
  if (info.device != device && !(info.kind == MemoryKind::kManaged && device.is_gpu())) {
    return InvalidArgument("it says ", device, ", but its bytes are on ", info.device);
  }
  return info;
}

// The buffer of one of Gangway's own exports that has come back with the same labels, or null.
Ref<Buffer> OwnBuffer(const DLManagedTensorVersioned& managed, Device device, bool read_only) {
  if (managed.deleter != &Exported::Delete) return nullptr;
  const Ref<Buffer>& own = static_cast<Exported*>(managed.manager_ctx)->tensor.buffer();
  return own->read_only() == read_only && own->device() == device ? own : nullptr;
}

// Of an added device. Its `data` is a handle.
absl::StatusOr<AnyTensor> ImportHandle(Core& core, Imported managed, Device device, DType dtype,
                                       Layout layout) {
  GW_RETURN_IF_ERROR(core.host.devices->Check(device));
  DLTensor tensor = managed->dl_tensor;
  const bool read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  const size_t offset = layout.num_elements() != 0 ? tensor.byte_offset : 0;
  Ref<Buffer> buffer = OwnBuffer(*managed, device, read_only);
  if (!buffer || buffer->handle() != tensor.data) {
    // A handle is no address, so any will do to measure from.
    constexpr uintptr_t kStart = 4096;
    void* handle = std::exchange(tensor.data, reinterpret_cast<void*>(kStart));
    GW_ASSIGN_OR_RETURN(const AddressRange span, SpanOf(tensor, dtype, layout));
    const size_t size = span.begin != span.end ? std::max(span.end, kStart) - kStart : 0;
    GW_ASSIGN_OR_RETURN(
        buffer, core.added(device).Adopt(device, handle, size, read_only, std::move(managed)));
    core.host.exposed->AddImport(buffer);
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, core.host.devices->StreamOf(device));
    GW_ASSIGN_OR_RETURN(Ref<Event> ready, stream->Record());
    buffer->allocation()->RecordForeignUse(std::move(ready));
  }
  GW_ASSIGN_OR_RETURN(DenseTensor dense,
                      DenseTensor::Create(std::move(buffer), dtype, std::move(layout), offset));
  return OnDevice(std::move(dense), device);
}

// Its consumer gets the handle, and Gangway's work on it has finished.
absl::Status ExportHandle(Core& core, const ConversionContext& context, const Buffer& buffer,
                          Access access, bool may_copy) {
  Mirror* mirror = buffer.allocation()->mirror();
  if (mirror != nullptr && !mirror->foreign && buffer.allocation()->exposed()) {
    return FailedPrecondition("a framework shares this memory on ", buffer.device(),
                              ". Export a copy (CopyPolicy::kAlways).");
  }
  GW_RETURN_IF_ERROR(core.added(buffer.device()).ToDevice(context, {&buffer, access}, may_copy));
  if (mirror != nullptr && access == Access::kWrite) mirror->foreign = true;
  return context.WaitOnHost(buffer, access);
}

absl::StatusOr<AnyTensor> Import(Core& core, Imported managed, const CallOptions& options) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  if (!managed) return InvalidArgument("it is null");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return InvalidArgument("it has version ", managed->version.major,
                           ", and Gangway reads version ", DLPACK_MAJOR_VERSION);
  }
  const DLTensor tensor = managed->dl_tensor;
  GW_ASSIGN_OR_RETURN(const DType dtype, FromDLDataType(tensor.dtype));
  if (BitWidth(dtype) < 8 && (managed->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0) {
    return InvalidArgument("its ", dtype,
                           " elements are padded. Pack them, or pass them as uint8.");
  }
  GW_ASSIGN_OR_RETURN(const Device device, FromDLDevice(tensor.device));
  GW_ASSIGN_OR_RETURN(Layout layout, LayoutOf(tensor));
  if (device.is_added())
    return ImportHandle(core, std::move(managed), device, dtype, std::move(layout));
  GW_ASSIGN_OR_RETURN(const AddressRange span, SpanOf(tensor, dtype, layout));
  const bool empty = span.begin == span.end;
  const bool ours_alone = (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0;
  const bool read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;

  Ref<Buffer> buffer = OwnBuffer(*managed, device, read_only);
  if (!buffer || empty || !RangeOf(*buffer->allocation()).Contains(span)) {
    GW_ASSIGN_OR_RETURN(MemoryInfo info, LocateImport(core, tensor.device, device, span));
    info.read_only = read_only;
    GW_ASSIGN_OR_RETURN(buffer, Buffer::Adopt(reinterpret_cast<void*>(span.begin),
                                              span.end - span.begin, std::move(managed), info));
    ours_alone ? buffer->allocation()->set_exposed(false) : core.host.exposed->AddImport(buffer);
    if (options.eager && !ours_alone && !empty && device.is_gpu()) {
      GW_ASSIGN_OR_RETURN(auto producer,
                          OutsiderOn(core, buffer->device(), nullptr, Access::kWrite));
      buffer->allocation()->AddOutsider(std::move(producer));
    }
  }
  const Device holder = device.is_gpu() ? buffer->device() : device;
  // Pinned memory belongs to no GPU, so only the caller can say which stream fills it.
  Ref<Stream> stream = tensor.device.device_type == kDLCUDAHost ? options.stream : nullptr;
  if (holder.is_gpu() && !empty) {
    GW_ASSIGN_OR_RETURN(stream, core.host.devices->StreamOf(holder, options));
  }
  if (stream && !empty) {
    GW_ASSIGN_OR_RETURN(Ref<Event> ready, stream->Record());
    buffer->allocation()->RecordForeignUse(std::move(ready));
  }
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  const size_t offset = empty ? 0 : first - reinterpret_cast<uintptr_t>(buffer->data());
  GW_ASSIGN_OR_RETURN(DenseTensor dense,
                      DenseTensor::Create(std::move(buffer), dtype, std::move(layout), offset));
  return OnDevice(std::move(dense), holder);
}

// Whether a consumer must not write the buffer, as when an immutable runtime holds its bytes.
bool IsProtected(Core& core, const Buffer& buffer) {
  buffer.state().conversion_holders.DropAll();
  if (buffer.device().is_gpu() && buffer.allocation()->frozen()) core.FlushLoans();
  return buffer.read_only() || buffer.allocation()->frozen();
}

bool IsImmutable(Consumer consumer) { return consumer >= Consumer::kImmutable; }

struct Unfit {
  CopyReason reason;
  std::string_view cause;
};

// Whether some order of its dimensions is row-major.
bool IsPermutedCompact(const DenseTensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t i = 0; i < tensor.shape().size(); ++i) {
    if (tensor.shape()[i] != 1) dims.emplace_back(tensor.strides()[i], tensor.shape()[i]);
  }
  std::ranges::sort(dims);
  int64_t expected = 1;
  return std::ranges::all_of(dims, [&](const auto& dim) {
    return dim.first == std::exchange(expected, expected * dim.second);
  });
}

std::optional<Unfit> FindUnfitForImmutable(const DenseTensor& tensor, Consumer consumer,
                                           const CallOptions& options) {
  if (tensor.num_elements() == 0) return std::nullopt;
  const MemoryTraits traits = MemoryTraits::Of(tensor);
  if (!traits.compact && !(consumer == Consumer::kImmutablePermuted && IsPermutedCompact(tensor)))
    return Unfit{CopyReason::kStrided, "is not compact (strided). Make it so"};
  if (traits.address % Allocator::kAlignment != 0)
    return Unfit{CopyReason::kMisaligned, "is off a 64-byte boundary (misaligned). Align it"};
  if (options.copy == CopyPolicy::kNever || !tensor.buffer()->state().writable_outside())
    return std::nullopt;
  return Unfit{CopyReason::kWritable,
               "would be kept, and its owner may write it (writable). If nothing will, ask for "
               "CopyPolicy::kNever"};
}

// Why the consumer needs a copy, if it does. Unless it is known to follow the whole standard, it
// may be PyTorch, which ignores the read-only flag and aborts on a negative stride. TensorFlow
// takes only unversioned and compact tensors, and aborts on one that is off a 64-byte boundary.
std::optional<Unfit> FindUnfit(const DenseTensor& tensor, bool read_only, Consumer consumer,
                               const CallOptions& options) {
  if (IsImmutable(consumer)) return FindUnfitForImmutable(tensor, consumer, options);
  const bool versioned = consumer == Consumer::kVersioned;
  if (versioned && !options.eager) return std::nullopt;
  if (read_only && !versioned) {
    return Unfit{CopyReason::kReadOnly,
                 "is read-only, which unversioned DLPack cannot say. Use versioned DLPack"};
  }
  if (read_only && options.copy != CopyPolicy::kNever) {
    return Unfit{CopyReason::kReadOnly,
                 "is read-only, which some consumers ignore. If this one will not write it, ask "
                 "for CopyPolicy::kNever"};
  }
  if (tensor.num_elements() == 0) return std::nullopt;
  const MemoryTraits traits = MemoryTraits::Of(tensor);
  if (traits.negative_strides) {
    return Unfit{CopyReason::kNegativeStrides,
                 "has a negative stride, which some consumers crash on. Make it compact"};
  }
  const size_t alignment = !versioned && traits.compact ? Allocator::kAlignment
                                                        : std::max(BitWidth(tensor.dtype()) / 8, 1);
  if (traits.address % alignment == 0) return std::nullopt;
  return Unfit{CopyReason::kMisaligned,
               "is misaligned, which some consumers crash on. Align it to 64 bytes"};
}

absl::StatusOr<DLManagedTensorVersioned*> Export(Core& core, AnyTensor value, Consumer consumer,
                                                 const CallOptions& options) {
  const Device device = options.device.value_or(value.device());
  Router::Request request = core.router().RequestFor(DenseTypeOn(device), options);
  request.device = device;
  Router::Converted converted = {std::move(value), false};
  GW_RETURN_IF_ERROR(ConvertForCaller(core, converted, request, options));
  const bool immutable = IsImmutable(consumer);
  bool read_only = immutable || IsProtected(core, *converted.tensor.box().memory()->buffer());
  if (const auto unfit =
          FindUnfit(*converted.tensor.box().memory(), read_only, consumer, options)) {
    if (request.copy == CopyPolicy::kNever)
      return FailedPrecondition(converted.tensor.Describe(), " ", unfit->cause,
                                ", or allow a copy.");
    request.copy = CopyPolicy::kAlways;
    request.always_reason = unfit->reason;
    converted.copied = false;
    GW_RETURN_IF_ERROR(ConvertForCaller(core, converted, request, options));
    read_only = immutable;
  }
  auto exported = std::make_unique<Exported>(*converted.tensor.box().memory(), device);
  const DenseTensor& tensor = exported->tensor;
  const Buffer& buffer = *tensor.buffer();
  const Access access = read_only ? Access::kRead : Access::kWrite;
  const ConversionContext context = core.Context(options, device);
  if (device.is_added()) {
    GW_RETURN_IF_ERROR(ExportHandle(core, context, buffer, access, core.AllowsCopies(options)));
  } else if (device.is_host()) {
    GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, access));
  } else if (tensor.size_bytes() != 0) {
    GW_ASSIGN_OR_RETURN(Ref<Stream> stream, context.stream());
    GW_RETURN_IF_ERROR(stream->Submit({{&buffer, access}}, absl::OkStatus).status());
    core.gpu()->FenceReturned(device);
    GW_RETURN_IF_ERROR(
        exported->BeginDeviceUse(core, stream == options.stream ? stream : nullptr, access));
  }
  if (immutable) {
    exported->freeze = Freeze(buffer.allocation());
  } else if (!buffer.read_only()) {
    buffer.allocation()->BeginExport();
    // A consumer's device work can outlast its export.
    device.is_gpu() ? core.host.exposed->Add(tensor.buffer())
                    : core.host.exposed->Index(tensor.buffer());
  }

  // Many consumers ignore or refuse a byte offset.
  DLTensor described = DescribeForCaller(tensor, device);
  if (tensor.num_elements() == 0) described.data = nullptr;
  exported->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = exported.get(),
      .deleter = &Exported::Delete,
      .flags = (read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
               (converted.copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0),
      .dl_tensor = described,
  };
  return &exported.release()->managed;
}

absl::StatusOr<DLManagedTensorVersioned*> ExportInOrder(Core& core, const TensorHandle& tensor,
                                                        Consumer consumer,
                                                        const CallOptions& options) {
  absl::StatusOr<DLManagedTensorVersioned*> exported;
  // The consumer may write, so earlier readers have to finish too.
  GW_RETURN_IF_ERROR(WithTensor(core, tensor, Access::kWrite, [&](AnyTensor value) {
    exported = Export(core, std::move(value), consumer, options);
    return Annotate(exported.status(), "cannot export a DLPack tensor");
  }));
  return exported;
}

}  // namespace
}  // namespace internal

absl::StatusOr<TensorHandle> Runtime::FromDLPack(DLManagedTensorVersioned* tensor,
                                                 const CallOptions& options) {
  const bool is_copy = tensor != nullptr && tensor->version.major == DLPACK_MAJOR_VERSION &&
                       (tensor->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0 &&
                       (tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
  absl::StatusOr<AnyTensor> imported =
      internal::Import(*core_, internal::Imported(tensor), options);
  if (imported.ok() && (options.device || options.copy == CopyPolicy::kAlways)) [[unlikely]] {
    CallOptions rest = options;
    if (is_copy && rest.copy == CopyPolicy::kAlways) rest.copy = CopyPolicy::kIfNeeded;
    const TensorType type = internal::DenseTypeOn(options.device.value_or(imported->device()));
    imported = Get(TensorHandle(*std::move(imported)), type, rest);
  }
  if (!imported.ok()) return internal::Annotate(imported.status(), "cannot import a DLPack tensor");
  return TensorHandle(*std::move(imported));
}

absl::StatusOr<DLManagedTensorVersioned*> Runtime::ToDLPack(const TensorHandle& tensor,
                                                            const CallOptions& options) {
  return internal::ExportInOrder(*core_, tensor, Consumer::kVersioned, options);
}

absl::StatusOr<TensorHandle> Runtime::FromUnversionedDLPack(DLManagedTensor* tensor,
                                                            const CallOptions& options) {
  return FromDLPack(internal::AddVersion(tensor), options);
}

absl::StatusOr<DLManagedTensor*> Runtime::ToUnversionedDLPack(const TensorHandle& tensor,
                                                              const CallOptions& options) {
  return FrontEnd(*this).ToUnversionedDLPack(tensor, Consumer::kUnversioned, options);
}

absl::StatusOr<DLManagedTensor*> FrontEnd::ToUnversionedDLPack(const TensorHandle& tensor,
                                                               Consumer consumer,
                                                               const CallOptions& options) const {
  GW_ASSIGN_OR_RETURN(DLManagedTensorVersioned* const exported,
                      internal::ExportInOrder(core_, tensor, consumer, options));
  return internal::Rehead<DLManagedTensor>(exported);
}

std::optional<CopyReason> FrontEnd::WhyExportCopies(const AnyTensor& tensor, Consumer consumer) {
  internal::LegacyValue* legacy = internal::AsLegacy(tensor);
  if (legacy != nullptr && !legacy->NeedsWait()) legacy->FindMemory().IgnoreError();
  const DenseTensor* memory = tensor.box().memory();
  if (memory == nullptr) return std::nullopt;
  const auto unfit = internal::FindUnfit(*memory, memory->read_only(), consumer, {.eager = true});
  return unfit ? std::optional(unfit->reason) : std::nullopt;
}

}  // namespace gangway
