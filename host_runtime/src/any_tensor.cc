#include "gangway/any_tensor.h"

#include "llvm/Support/MathExtras.h"

namespace gangway {

internal::MemoryTraits internal::MemoryTraits::Of(const DenseTensor& tensor) {
  const bool empty = tensor.num_elements() == 0;
  return {
      .address = static_cast<uint8_t>(empty ? 0 : reinterpret_cast<uintptr_t>(tensor.data())),
      .kind = tensor.buffer()->memory_kind(),
      .owner = tensor.device(),
      .compact = tensor.layout().is_compact(),
      .negative_strides = tensor.layout().has_negative_stride(),
      .read_only = tensor.read_only(),
  };
}

size_t internal::DenseSizeBytes(DType dtype, Dims shape) {
  uint64_t bits = BitWidth(dtype);
  for (const int64_t size : shape) bits = llvm::SaturatingMultiply<uint64_t>(bits, size);
  return llvm::divideCeil(bits, uint64_t{8});
}

std::string AnyTensor::Describe() const {
  return absl::StrCat(dtype(), ToString(shape()), " on ", device());
}

}  // namespace gangway
