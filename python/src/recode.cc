// Repacks elements of under 8 bits, which each framework stores in a way of its own. It is a
// registered conversion, so that the report counts it and the policy can forbid it.
#include <nanobind/stl/vector.h>

#include <vector>

#include "binding.h"

namespace gangway::python {
namespace {

// The elements of `source` as they should be in a uint8 tensor of `bytes_shape`. On both sides they
// lie end to end, lowest bits first, in slots of up to 8 bits.
struct NarrowElements {
  static constexpr std::string_view kTypeName = "narrow_elements";

  DType dtype() const { return DType::kUInt8; }
  Dims shape() const { return bytes_shape; }
  Device device() const { return Device::Cpu(); }

  DenseHostTensor source;
  int source_slot;
  int slot;  // 2, 4 or 8
  int bits;
  bool extend_sign;
  std::vector<int64_t> bytes_shape;
};

absl::StatusOr<DenseHostTensor> Recode(const NarrowElements& elements,
                                       const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(DenseTensor result, context.Allocate(DType::kUInt8, elements.shape()));
  GW_ASSIGN_OR_RETURN(void* data, result.MutableData());
  const size_t size = elements.source.size_bytes();
  const size_t count = size * 8 / elements.source_slot;
  const size_t per_byte = 8 / elements.slot;
  if (result.size_bytes() > (count + per_byte - 1) / per_byte)
    return absl::InvalidArgumentError("the result would have more elements than the source");
  std::vector<uint8_t> compact;
  const auto* from = static_cast<const uint8_t*>(elements.source.data());
  if (!elements.source.layout().is_compact()) {
    compact.resize(size);
    elements.source.CopyTo(compact.data());
    from = compact.data();
  }
  const unsigned sign = elements.extend_sign ? 1U << (elements.bits - 1) : 0;
  const auto element = [&](size_t index) {
    const size_t bit = index * elements.source_slot;
    unsigned window = from[bit / 8];
    if (bit % 8 + elements.bits > 8) window |= unsigned{from[bit / 8 + 1]} << 8;
    return ((window >> bit % 8 & ((1U << elements.bits) - 1)) ^ sign) - sign;
  };
  auto* to = static_cast<uint8_t*>(data);
  std::fill_n(to, result.size_bytes(), 0);
  for (size_t i = 0; i < std::min(count, result.size_bytes() * per_byte); ++i)
    to[i / per_byte] |= element(i) << i % per_byte * elements.slot;
  return DenseHostTensor::From(std::move(result));
}

TensorHandle RecodeTensor(const Bridge& bridge, const TensorHandle& tensor, int source_slot,
                          int slot, int bits, bool extend_sign, std::vector<int64_t> shape) {
  const AnyTensor host = bridge.Get(tensor, kTypeOf<DenseHostTensor>, {.device = Device::Cpu()});
  const NarrowElements elements = {
      *host.As<DenseHostTensor>(), source_slot, slot, bits, extend_sign, std::move(shape)};
  return bridge.Get(elements, kTypeOf<DenseHostTensor>);
}

}  // namespace

absl::Status AddRecoding(Registry& registry) {
  return registry.Add("repack_elements", Cost::kCopy, Recode);
}

void BindRecoding(nb::class_<Bridge>& bridge) { bridge.def("recode", RecodeTensor); }

}  // namespace gangway::python
