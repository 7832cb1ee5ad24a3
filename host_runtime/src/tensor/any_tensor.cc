#include "gangway/any_tensor.h"

#include "host_runtime/internal/memory/buffer_state.h"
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

internal::AccessOrder* internal::TensorBox::order(Sequencer* sequencer) {
  if (const DenseTensor* known = memory()) return known->buffer()->state().order.Get(sequencer);
  return sequencer != nullptr ? MakeOrder(*sequencer) : own_order_.Get();
}

internal::AccessOrder* internal::TensorBox::OfferOrder(AccessOrder* order) {
  return (memory() != nullptr ? memory()->buffer()->state().order : own_order_).Offer(order);
}

size_t internal::DenseSizeBytes(DType dtype, Dims shape) {
  uint64_t bits = BitWidth(dtype);
  for (const uint64_t size : shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) bits = UINT64_MAX;
  }
  return llvm::divideCeil(bits, uint64_t{8});
}

[[gnu::cold]] absl::Status AnyTensor::IsNot(internal::Trusted /*key*/, TensorType wanted) const {
  if (type() == wanted) return internal::InvalidArgument("two classes are named ", wanted.name());
  return internal::FailedPrecondition(Describe(), " is a ", type().name(), " tensor, not ",
                                      wanted.name(), ". Convert it first.");
}

[[gnu::cold, gnu::noinline]] std::string AnyTensor::Describe() const {
  return internal::Cat(dtype(), ToString(shape()), " on ", device());
}

}  // namespace gangway
