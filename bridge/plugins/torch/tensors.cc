#include "tensors.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "error.h"
#include "storage.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

using c10::DispatchKey;

uintptr_t StorageId(const at::Tensor& tensor) {
  // A sparse tensor aliases the values that it was made from, and those that it gives out.
  if (tensor.is_sparse() || tensor.is_sparse_csr()) {
    const OwnCalls own_calls;
    const c10::NoGradGuard no_grad;
    return StorageId(tensor.is_sparse() ? tensor._values() : tensor.values());
  }
  if (!tensor.has_storage() || tensor.is_meta()) return 0;
  // Gangway's aliases of read-only memory have a storage each, and share only its context.
  const c10::Storage& storage = tensor.storage();
  return reinterpret_cast<uintptr_t>(IsReadOnly(storage) ? storage.data_ptr().get_context()
                                                         : storage.unsafeGetStorageImpl());
}

// PyTorch aborts on a negative stride, even one that means nothing.
void SetLayout(c10::TensorImpl& impl, const DLTensor& source, int64_t offset) {
  const c10::IntArrayRef shape(source.shape, source.ndim);
  const c10::IntArrayRef strides(source.strides, source.ndim);
  const auto negative = [](int64_t number) { return number < 0; };
  if (std::ranges::any_of(shape, negative)) {
    Fail(GW_INVALID_ARGUMENT, "shape ", shape, " has a negative size");
  }
  if (std::ranges::none_of(strides, negative)) {
    impl.set_sizes_and_strides(shape, strides, offset);
    return;
  }
  const bool empty = std::ranges::count(shape, 0) != 0;
  c10::SmallVector<int64_t, 8> usable(strides.begin(), strides.end());
  for (size_t i = 0; i < usable.size(); ++i) {
    if (usable[i] >= 0) continue;
    if (shape[i] > 1 && !empty) {
      Fail(GW_INVALID_ARGUMENT, "PyTorch cannot use the negative strides ", strides,
           ". Copy the tensor first.");
    }
    usable[i] = 1;
  }
  impl.set_sizes_and_strides(shape, usable, offset);
}

[[gnu::noinline]] void InspectInGeneral(const at::Tensor& tensor, gw_tensor_info* info) {
  info->opaque_kind = OpaqueKind(tensor);
  info->form = info->opaque_kind == nullptr ? GW_FORM_DENSE : GW_FORM_OPAQUE;
  info->device = {kDLCPU, 0};
  info->rank = 0;
  if (!tensor.defined()) return;
  info->device = ToDlpack(tensor.device());
  info->dtype = ToDlpack(tensor.scalar_type()).value_or(DLDataType{});
  info->flags = tensor.is_conj() || tensor.is_neg() ? GW_TENSOR_LAZY : 0;
  if (info->opaque_kind == nullptr && !tensor.is_contiguous()) info->flags |= GW_TENSOR_STRIDED;
  if (tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr &&
      (tensor.requires_grad() || tensor._fw_grad(/*level=*/0).defined())) {
    info->flags |= GW_TENSOR_REQUIRES_GRAD;
  }
  if (tensor.is_cuda() && info->opaque_kind == nullptr && tensor.use_count() == 1 &&
      tensor.storage().unique() && !IsCopyOnWrite(tensor.storage())) {
    info->flags |= GW_TENSOR_UNALIASED;
  }
  info->storage_id = StorageId(tensor);
  if (!HasConcreteShape(tensor)) return;
  const c10::IntArrayRef shape = tensor.sizes();
  info->rank = static_cast<int32_t>(shape.size());
  if (info->rank <= info->shape_capacity) std::ranges::copy(shape, info->shape);
}

[[gnu::noinline]] gw_handle* WrapOnOwnDevice(const gw_memory& memory) {
  const auto dtype = caffe2::TypeMeta::fromScalarType(ToTorch(memory.tensor.dtype));
  auto tensor = std::make_unique<at::Tensor>(at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage::create_legacy(c10::kCPU), c10::DispatchKeySet(DispatchKey::PrivateUse1),
      dtype));
  SetLayout(*tensor->unsafeGetTensorImpl(), memory.tensor,
            static_cast<int64_t>(memory.tensor.byte_offset / dtype.itemsize()));
  tensor->unsafeGetTensorImpl()->set_storage_keep_dtype(own_device.load()->wrap(memory));
  return ToHandle(tensor.release());
}

}  // namespace

[[gnu::noinline]] gw_handle* Wrap(const Gpus& gpus, const gw_memory& memory) {
  const DLTensor& source = memory.tensor;
  const c10::Device device = ToTorch(source.device);
  // Gangway keeps a wrapper for later ops, and an inference tensor would refuse their writes.
  std::optional<c10::InferenceMode> normal_mode;
  if (c10::InferenceMode::is_enabled()) normal_mode.emplace(false);
  if (IsOwn(device)) return WrapOnOwnDevice(memory);
  gpus.Check(device);
  const auto dtype = caffe2::TypeMeta::fromScalarType(ToTorch(source.dtype));
  if (source.ndim < 0) Fail(GW_INVALID_ARGUMENT, "rank ", source.ndim, " is negative");

  // A storage offset counts elements, so the storage must start a whole number of them before the
  // first one.
  const size_t size = source.data != nullptr ? memory.allocation_size : 0;
  const size_t skipped = std::min<size_t>(source.byte_offset % dtype.itemsize(), size);
  ForeignStorage storage(static_cast<char*>(source.data) + skipped, size - skipped, device, memory);

  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      storage.Take(), c10::DispatchKeySet(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU),
      dtype);
  SetLayout(*tensor.unsafeGetTensorImpl(), source,
            static_cast<int64_t>(source.byte_offset / dtype.itemsize()));
  if (!FitsStorage(tensor)) {
    Fail(GW_INVALID_ARGUMENT, Describe(tensor), " lies outside its allocation of ", size, " bytes");
  }
  gw_handle* handle = ToHandle(new at::Tensor(std::move(tensor)));
  storage.Adopt(memory.owner);
  return handle;
}

[[gnu::flatten]] void Inspect(const at::Tensor& tensor, gw_tensor_info* info) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const std::optional<DLDataType> dtype =
      IsOrdinary(impl) ? ToDlpack(impl.dtype().toScalarType()) : std::nullopt;
  if (!dtype || IsCopyOnWrite(impl.unsafe_storage())) return InspectInGeneral(tensor, info);
  const c10::IntArrayRef shape = impl.sizes();
  info->form = GW_FORM_DENSE;
  info->flags = tensor.use_count() == 1 && impl.unsafe_storage().unique() ? GW_TENSOR_UNALIASED : 0;
  if (!impl.is_contiguous()) info->flags |= GW_TENSOR_STRIDED;
  info->dtype = *dtype;
  info->device = {kDLCPU, 0};
  info->rank = static_cast<int32_t>(shape.size());
  info->storage_id = reinterpret_cast<uintptr_t>(impl.unsafe_storage().unsafeGetStorageImpl());
  info->opaque_kind = nullptr;
  if (info->rank > info->shape_capacity) return;
  for (size_t i = 0; i < shape.size(); ++i) info->shape[i] = shape[i];
}

[[gnu::flatten]] void View(const at::Tensor& tensor, gw_memory* memory) {
  if (const char* kind = OpaqueKind(tensor)) [[unlikely]] {
    Fail(GW_INVALID_ARGUMENT, "a PyTorch ", kind, " has no dense form. Make a dense tensor of it",
         " first, with an op such as aten::to_dense or aten::dequantize.self.");
  }
  if (!FitsStorage(tensor)) {
    Fail(GW_FAILED_PRECONDITION, Describe(tensor), " lies outside its storage of ",
         tensor.storage().nbytes(), " bytes, which was shrunk or freed");
  }
  DLTensor& view = memory->tensor;
  view.device = ToDlpack(tensor.device());
  view.dtype = *ToDlpack(tensor.scalar_type());
  view.ndim = static_cast<int32_t>(tensor.dim());
  const c10::IntArrayRef shape = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  for (size_t i = 0; i < shape.size(); ++i) {
    view.shape[i] = shape[i];
    view.strides[i] = strides[i];
  }
  view.byte_offset = static_cast<uint64_t>(tensor.storage_offset()) * tensor.itemsize();
  // An empty tensor's offset may be past the end of its storage.
  view.byte_offset = std::min<uint64_t>(view.byte_offset, tensor.storage().nbytes());
  (IsOwn(tensor.device()) ? own_device.load()->pin : Pin)(tensor.storage(), memory);
}

gw_handle* Resolve(const Gpus& gpus, const at::Tensor& tensor, void* stream) {
  const Gpus::Scope on_stream(gpus, IsOwn(tensor.device()) ? c10::kCPU : tensor.device(), stream);
  const OwnCalls own_calls;
  const c10::NoGradGuard no_grad;
  return ToHandle(new at::Tensor(tensor.clone(c10::MemoryFormat::Contiguous)));
}

std::unique_ptr<at::Tensor> OwnResult(at::Tensor tensor) {
  // Whoever else holds the TensorImpl would see this handle's changes of shape.
  if (tensor.use_count() > 1) tensor = Alias(tensor);
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->is_wrapped_number()) impl->set_wrapped_number(false);
  return std::make_unique<at::Tensor>(std::move(tensor));
}

namespace {

// A VariableVersion is one counted pointer, which it does not give out. This moves that in and out.
class VersionBits {
 public:
  explicit VersionBits(c10::VariableVersion version) : version_(std::move(version)) {}
  explicit VersionBits(void* pointer) { Swap(pointer); }

  c10::VariableVersion& version() { return version_; }
  void* Release() { return Swap(nullptr); }

 private:
  static_assert(sizeof(c10::VariableVersion) == sizeof(void*));

  void* Swap(void* pointer) {
    void* before = nullptr;
    std::memcpy(static_cast<void*>(&before), static_cast<void*>(&version_), sizeof(pointer));
    std::memcpy(static_cast<void*>(&version_), static_cast<void*>(&pointer), sizeof(pointer));
    return before;
  }

  c10::VariableVersion version_;
};

}  // namespace

gw_owner WriteCounter(const at::Tensor& tensor) {
  return {VersionBits(tensor.unsafeGetTensorImpl()->version_counter()).Release(),
          [](void* counter) { const VersionBits dropped(counter); }};
}

int CountWrites(void* counter, int writes) {
  VersionBits bits(counter);
  for (int i = 0; i < writes; ++i) bits.version().bump();
  const bool in_use = !bits.version().unique();
  bits.Release();
  return in_use ? 1 : 0;
}

gw_handle* Retain(gw_handle* handle) { return ToHandle(new at::Tensor(*FromHandle(handle))); }

[[gnu::noinline]] at::Tensor Alias(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return at::Tensor(impl->shallow_copy_and_detach(impl->version_counter(),
                                                  /*allow_tensor_metadata_change=*/true));
}

}  // namespace gangway::pytorch
