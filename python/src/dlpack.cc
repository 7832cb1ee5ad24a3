// DLPack's Python protocol: capsules, streams, and the C exchange API.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <atomic>
#include <string>
#include <type_traits>

#include "binding.h"

namespace gangway::python {
namespace {

using Versioned = DLManagedTensorVersioned;

template <typename Managed>
constexpr bool kIsVersioned = std::is_same_v<Managed, Versioned>;
template <typename Managed>
constexpr const char* kFreshName = kIsVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
constexpr const char* kUsedName =
    kIsVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

// The deleter of Gangway's own exports, once there has been one.
template <typename Managed>
std::atomic<void (*)(Managed*)> own_deleter = nullptr;

struct CallDeleter {
  template <typename Managed>
  void operator()(Managed* managed) const {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};
template <typename Managed>
using Owned = std::unique_ptr<Managed, CallDeleter>;

// What the capsule holds, or null unless it is a fresh one of that kind.
template <typename Managed>
Managed* PeekAt(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), kFreshName<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kFreshName<Managed>));
}

template <typename Managed>
Managed* TakeFrom(nb::handle capsule) {
  void* managed = PyCapsule_GetPointer(capsule.ptr(), kFreshName<Managed>);
  if (managed == nullptr) throw nb::python_error();
  PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
  return static_cast<Managed*>(managed);
}

// A Python producer's deleter takes the GIL, so the library gets a stand-in whose deleter does not.
// Gangway's own exports stay as they are, for the library to recognise.
template <typename Managed>
Managed* WithSafeDeleter(Managed* managed) {
  if constexpr (kIsVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) return managed;
  }
  if (managed->deleter == own_deleter<Managed>.load()) return managed;
  auto* stand_in = new Managed(*managed);
  stand_in->manager_ctx = managed;
  stand_in->deleter = [](Managed* self) {
    const std::unique_ptr<Managed> owned(self);
    ReleaseWithGil(
        [original = static_cast<Managed*>(self->manager_ctx)] { CallDeleter()(original); });
  };
  return stand_in;
}

template <typename Managed>
TensorHandle Consume(absl::StatusOr<TensorHandle> (Runtime::*from)(Managed*, const CallOptions&),
                     const Bridge& bridge, nb::handle capsule, std::optional<ElementType> as) {
  Managed* managed = WithSafeDeleter(TakeFrom<Managed>(capsule));
  if (as) managed->dl_tensor.dtype = ToDLPack(as->dtype).value();
  const auto consume = [&] { return (bridge.runtime.get()->*from)(managed, {.eager = true}); };
  return Unwrap(WithoutGil(consume), PyExc_BufferError);
}

TensorHandle FromCapsule(const Bridge& bridge, nb::handle capsule, std::optional<ElementType> as) {
  const auto named = [&](const char* name) { return PyCapsule_IsValid(capsule.ptr(), name) != 0; };
  if (named(kFreshName<Versioned>)) return Consume(&Runtime::FromDLPack, bridge, capsule, as);
  if (named(kFreshName<DLManagedTensor>))
    return Consume(&Runtime::FromUnversionedDLPack, bridge, capsule, as);
  if (named(kUsedName<Versioned>) || named(kUsedName<DLManagedTensor>)) {
    throw nb::value_error(
        "this DLPack capsule has already been consumed, and can be used only once. Ask its "
        "producer for a new one, or pass the producer itself.");
  }
  throw nb::type_error("expected a DLPack capsule, named \"dltensor_versioned\" or \"dltensor\"");
}

// For an unversioned capsule of a value that never changes. It is as good as a read-only copy.
TensorHandle FromImmutableCapsule(const Bridge& bridge, nb::handle capsule) {
  DLManagedTensor* inner = WithSafeDeleter(TakeFrom<DLManagedTensor>(capsule));
  auto* outer = new Versioned{
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = inner,
      .deleter =
          [](Versioned* self) {
            CallDeleter()(
                static_cast<DLManagedTensor*>(std::unique_ptr<Versioned>(self)->manager_ctx));
          },
      .flags = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED,
      .dl_tensor = inner->dl_tensor};
  const auto consume = [&] { return bridge.runtime->FromDLPack(outer, {.eager = true}); };
  return Unwrap(WithoutGil(consume), PyExc_BufferError);
}

std::optional<std::string> WhyExportCopies(const TensorHandle& tensor, Consumer consumer) {
  const AnyTensor ready = Ready(tensor);
  const auto reason = WithoutGil([&] { return FrontEnd::WhyExportCopies(ready, consumer); });
  return reason ? std::optional<std::string>(Name(*reason)) : std::nullopt;
}

// Null unless it is a fresh capsule of the version that Gangway reads.
Versioned* HeaderOf(nb::handle capsule) {
  auto* managed = PeekAt<Versioned>(capsule);
  return managed != nullptr && managed->version.major == DLPACK_MAJOR_VERSION ? managed : nullptr;
}

template <uint64_t kFlag>
bool HasFlag(nb::handle capsule) {
  const Versioned* managed = HeaderOf(capsule);
  return managed != nullptr && (managed->flags & kFlag) != 0;
}

void MarkCopied(nb::handle capsule) {
  if (Versioned* managed = HeaderOf(capsule)) managed->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
}

// The name of a capsule's dtype if each byte holds one narrower element, or a pair of float4s.
std::optional<std::string> NarrowName(nb::handle capsule) {
  DLDataType dtype{};
  bool padded = false;
  if (const Versioned* managed = HeaderOf(capsule)) {
    dtype = managed->dl_tensor.dtype;
    padded = (managed->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0;
  } else if (const auto* older = PeekAt<DLManagedTensor>(capsule)) {
    dtype = older->dl_tensor.dtype;
  }
  if (!padded) {
    const bool pair = dtype.code == kDLFloat4_e2m1fn && dtype.bits == 4 && dtype.lanes == 2;
    return pair ? std::optional<std::string>("float4_e2m1fn_x2") : std::nullopt;
  }
  const std::optional<DType> known = DTypeFromDLPack(dtype);
  if (!known || BitWidth(*known) >= 8) return std::nullopt;
  return std::string(Name(*known));
}

template <typename Managed>
nb::object ToCapsule(Owned<Managed> managed) {
  const auto destroy = [](PyObject* self) {
    const nb::error_scope pending_exception;
    const Owned<Managed> unconsumed(PeekAt<Managed>(self));
  };
  nb::object capsule = Checked(PyCapsule_New(managed.get(), kFreshName<Managed>, destroy));
  static_cast<void>(managed.release());
  return capsule;
}

// An element of under 8 bits keeps the byte that it had, unless several lanes fill that.
template <typename Managed>
void Relabel(Managed& managed, ElementType as) {
  DLDataType& dtype = managed.dl_tensor.dtype;
  dtype = ToDLPack(as.dtype).value();
  dtype.lanes = as.lanes;
  if constexpr (kIsVersioned<Managed>) {
    if (dtype.bits * dtype.lanes < 8) managed.flags |= DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
  }
}

template <typename Managed>
nb::object Produce(Consumer consumer, const Bridge& bridge, const TensorHandle& tensor,
                   const CallOptions& options, std::optional<ElementType> as) {
  const auto produce = [=](Runtime& runtime) -> absl::StatusOr<Owned<Managed>> {
    Managed* exported = nullptr;
    if constexpr (kIsVersioned<Managed>) {
      GW_ASSIGN_OR_RETURN(exported, runtime.ToDLPack(tensor, options));
    } else {
      GW_ASSIGN_OR_RETURN(exported,
                          FrontEnd(runtime).ToUnversionedDLPack(tensor, consumer, options));
    }
    return Owned<Managed>(exported);
  };
  if (options.copy != CopyPolicy::kAlways && consumer < Consumer::kImmutable)
    bridge.PrepareToHandOut(tensor);
  Owned<Managed> managed = Unwrap(bridge.Converting(tensor, produce), PyExc_BufferError);
  own_deleter<Managed> = managed->deleter;
  IssueWarnings();
  if (as) Relabel(*managed, *as);
  return ToCapsule(std::move(managed));
}

nb::object Export(const Bridge& bridge, const TensorHandle& tensor, Device device,
                  std::optional<bool> copy, std::optional<uintptr_t> stream, Consumer consumer,
                  std::optional<ElementType> as) {
  const auto produce = [&] {
    const CallOptions options = OptionsFor(device, copy);
    return consumer == Consumer::kVersioned
               ? Produce<Versioned>(consumer, bridge, tensor, options, as)
               : Produce<DLManagedTensor>(consumer, bridge, tensor, options, as);
  };
  if (!stream || !bridge.gpu) return produce();
  // The consumer may destroy its stream at any time after this call, so the library never sees it.
  const Ref<Stream> theirs =
      Unwrap(bridge.gpu->AdoptStream(device, reinterpret_cast<void*>(*stream)), PyExc_BufferError);
  // This comes before anything spoils a capture that it is in.
  RaiseIfError(theirs->Run(absl::OkStatus), PyExc_BufferError);
  nb::object capsule = produce();
  const Ref<Stream> own = Unwrap(bridge.runtime->stream(device));
  RaiseIfError(theirs->WaitFor(*Unwrap(own->Record(), PyExc_BufferError)), PyExc_BufferError);
  return capsule;
}

// NumPy follows the whole standard, so it needs none of the copies that other consumers get.
nb::object ExportToNumPy(const Bridge& bridge, const TensorHandle& tensor,
                         std::optional<ElementType> as) {
  return Produce<Versioned>(Consumer::kVersioned, bridge, tensor, {.device = Device::Cpu()}, as);
}

// ---- The C exchange API. Its tensors are ordered on the default runtime's streams. ----

nb::object ExchangeHook(const char* name) {
  return nb::module_::import_("gangway._runtime").attr(name);
}

// Returns 0, or -1 with a Python exception set.
template <typename Function>
int Exchange(Function function) noexcept {
  const nb::gil_scoped_acquire gil;
  const nb::object done = nb::steal(ForCPython([&] {
    function();
    return nb::none();
  }));
  return done.is_valid() ? 0 : -1;
}

absl::StatusOr<AnyTensor> AllocateLike(const Bridge& bridge, const DLTensor& prototype) {
  const std::optional<DType> dtype = DTypeFromDLPack(prototype.dtype);
  if (!dtype) return absl::InvalidArgumentError("the prototype's dtype is unknown");
  if (prototype.ndim < 0 || (prototype.ndim > 0 && prototype.shape == nullptr))
    return absl::InvalidArgumentError("the prototype's rank is negative, or its shape is null");
  const Dims shape(prototype.shape, prototype.ndim);
  if (prototype.device.device_type == kDLCPU) return DenseHostTensor::Allocate(*dtype, shape);
  if (prototype.device.device_type != kDLCUDA || !bridge.gpu)
    return absl::InvalidArgumentError(
        "the prototype is on neither the host nor a GPU of Gangway's");
  const Device device = Device::Gpu(prototype.device.device_id);
  GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, bridge.runtime->stream(device));
  GW_ASSIGN_OR_RETURN(Ref<Allocator> allocator, bridge.gpu->DeviceAllocator(device));
  GW_ASSIGN_OR_RETURN(DenseTensor tensor,
                      DenseTensor::Allocate(*dtype, shape, std::move(allocator), stream.get()));
  return DenseGpuTensor::From(std::move(tensor));
}

Bridge DefaultBridge() { return nb::cast<Bridge>(ExchangeHook("DEFAULT").attr("_bridge")); }

int ExchangeAllocate(DLTensor* prototype, Versioned** out, void* context,
                     void (*set_error)(void*, const char*, const char*)) {
  const nb::gil_scoped_acquire gil;
  const int result = Exchange([&] {
    const Bridge bridge = DefaultBridge();
    *out = Unwrap(
        WithoutGil([&] { return bridge.runtime->ToDLPack(AllocateLike(bridge, *prototype)); }));
  });
  if (result != 0) {
    const nb::python_error error;
    set_error(context, nb::type_name(error.type()).c_str(), nb::str(error.value()).c_str());
  }
  return result;
}

int ExchangeExport(void* tensor, Versioned** out) {
  return Exchange([&] {
    const nb::handle object = static_cast<PyObject*>(tensor);
    *out = TakeFrom<Versioned>(ExchangeHook("export_for_exchange")(object));
  });
}

int ExchangeImport(Versioned* managed, void** out) {
  return Exchange([&] {
    const nb::object capsule = ToCapsule(Owned<Versioned>(managed));
    *out = ExchangeHook("DEFAULT").attr("from_dlpack")(capsule).release().ptr();
  });
}

int ExchangeStream(DLDeviceType type, int32_t id, void** out) {
  *out = nullptr;
  if (type != kDLCUDA && type != kDLCUDAManaged) return 0;
  return Exchange(
      [&] { *out = Unwrap(DefaultBridge().runtime->stream(Device::Gpu(id)))->native(); });
}

// It has no function for a borrowed view, which is optional: a tensor may be pending or lazy, so
// there may be nothing to borrow.
constinit DLPackExchangeAPI exchange_api = {
    .header = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}},
    .managed_tensor_allocator = ExchangeAllocate,
    .managed_tensor_from_py_object_no_sync = ExchangeExport,
    .managed_tensor_to_py_object_no_sync = ExchangeImport,
    .current_work_stream = ExchangeStream,
};

}  // namespace

void BindDLPack(nb::module_& module, nb::class_<Bridge>& bridge) {
  module.attr("exchange_api") = nb::capsule(&exchange_api, "dlpack_exchange_api");
  nb::enum_<Consumer>(module, "Consumer")
      .value("VERSIONED", Consumer::kVersioned)
      .value("UNVERSIONED", Consumer::kUnversioned)
      .value("IMMUTABLE", Consumer::kImmutable)
      .value("IMMUTABLE_PERMUTED", Consumer::kImmutablePermuted);
  module.def("narrow_name", NarrowName)
      .def("why_export_copies", WhyExportCopies)
      .def("is_copied", HasFlag<DLPACK_FLAG_BITMASK_IS_COPIED>, nb::arg().none())
      .def("is_read_only", HasFlag<DLPACK_FLAG_BITMASK_READ_ONLY>)
      .def("mark_copied", MarkCopied);
  bridge.def("from_capsule", FromCapsule, nb::arg(), nb::arg().none())
      .def("from_immutable_capsule", FromImmutableCapsule)
      .def("to_numpy_capsule", ExportToNumPy, nb::arg(), nb::arg().none())
      .def("to_capsule", Export, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg().none());
}

}  // namespace gangway::python
