#include "tensor_facts.h"

#include <ATen/core/Tensor.h>

#include <limits>

#include "types.h"

namespace gangway::pytorch {
namespace {

// What Extent gives for elements that no allocation can hold.
constexpr size_t kUnbounded = std::numeric_limits<size_t>::max();

[[gnu::noinline]] const char* KindOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined tensor";
  if (tensor.is_sparse() || tensor.is_sparse_csr()) return "sparse tensor";
  if (tensor.is_meta()) return "meta tensor";
  if (tensor.is_quantized()) return "quantised tensor";
  if (tensor.is_nested()) return "nested tensor";
  if (tensor.is_mkldnn()) return "mkldnn tensor";
  if (tensor._is_zerotensor()) return "zero tensor";
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has(c10::DispatchKey::Python) || keys.has(c10::DispatchKey::Functionalize) ||
      !tensor.has_storage() || !HasConcreteShape(tensor)) {
    return "tensor subclass or wrapper";
  }
  if (!tensor.is_cpu() && !tensor.is_cuda() && !IsOwn(tensor.device()))
    return "tensor on another kind of device";
  if (!ToDlpack(tensor.scalar_type())) return "tensor of a dtype that DLPack lacks";
  return nullptr;
}

}  // namespace

bool HasConcreteShape(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

const char* OpaqueKind(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return IsOrdinary(impl) && ToDlpack(impl.dtype().toScalarType()) ? nullptr : KindOf(tensor);
}

size_t Extent(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  const c10::IntArrayRef shape = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  size_t extent = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    size_t step = 0;  // A negative product overflows too.
    if (__builtin_mul_overflow(shape[i] - 1, strides[i], &step) ||
        __builtin_add_overflow(extent, step, &extent)) {
      return kUnbounded;
    }
  }
  return __builtin_mul_overflow(extent, tensor.itemsize(), &extent) ? kUnbounded : extent;
}

bool FitsStorage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  size_t end = 0;
  return !__builtin_mul_overflow(tensor.storage_offset(), tensor.itemsize(), &end) &&
         !__builtin_add_overflow(end, Extent(tensor), &end) && end <= tensor.storage().nbytes() &&
         tensor.storage().data() != nullptr;
}

[[gnu::noinline]] std::string Describe(const at::Tensor& tensor) {
  if (!HasConcreteShape(tensor)) return OpaqueKind(tensor);
  return c10::str(DtypeName(tensor.scalar_type()), tensor.sizes(), " on ", tensor.device());
}

}  // namespace gangway::pytorch
