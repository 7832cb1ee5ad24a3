#include "gangway/elements.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "absl/strings/escaping.h"
#include "dtype_table.h"
#include "gangway/string_tensor.h"
#include "llvm/Support/MathExtras.h"

namespace gangway {
namespace {

// Up to 64 bits, starting `first_bit` into `bytes`. Those that start inside a byte are few.
uint64_t ReadBits(const char* bytes, int first_bit, int width) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, (first_bit + width + 7) / 8);
  return (bits >> first_bit) & llvm::maskTrailingOnes<uint64_t>(width);
}

double ToDouble(uint64_t bits, const internal::FloatFormat& format, int width) {
  using enum internal::Specials;
  const auto ones = llvm::maskTrailingOnes<uint64_t>;
  // One that is all exponent has no sign and no zero.
  const bool is_power = format.exponent_bits == width;
  const int fraction_bits = is_power ? 0 : width - 1 - format.exponent_bits;
  const double sign = !is_power && bits >> (width - 1) != 0 ? -1 : 1;
  const uint64_t fraction = bits & ones(fraction_bits);
  const uint64_t exponent = bits >> fraction_bits & ones(format.exponent_bits);
  const bool is_highest = exponent == ones(format.exponent_bits);
  if (format.specials == kIeee && is_highest && fraction == 0) return sign * HUGE_VAL;
  if ((format.specials == kIeee && is_highest) ||
      (format.specials == kAllOnes && is_highest && fraction == ones(fraction_bits)) ||
      (format.specials == kNegativeZero && sign < 0 && exponent == 0 && fraction == 0)) {
    return std::copysign(std::nan(""), sign);
  }
  const bool is_normal = exponent != 0 || is_power;
  const uint64_t significand = is_normal ? fraction | uint64_t{1} << fraction_bits : fraction;
  const int scale = (is_normal ? static_cast<int>(exponent) : 1) - format.bias - fraction_bits;
  return sign * std::ldexp(static_cast<double>(significand), scale);
}

// The one place that branches on a dtype.
Element Decode(const internal::DTypeRow& row, const char* bytes, int first_bit) {
  const int half = row.bits / 2;
  switch (row.code) {
    case kDLBool:
      return *bytes != 0;
    case kDLInt:
      return llvm::SignExtend64(ReadBits(bytes, first_bit, row.bits), row.bits);
    case kDLUInt:
    case kDLOpaqueHandle:
      return ReadBits(bytes, first_bit, row.bits);
    case kDLComplex:
      return std::complex(ToDouble(ReadBits(bytes, 0, half), row.format, half),
                          ToDouble(ReadBits(bytes + half / 8, 0, half), row.format, half));
    default:
      return ToDouble(ReadBits(bytes, first_bit, row.bits), row.format, row.bits);
  }
}

// Floats get the fewest digits that read back as the same value.
struct Printer {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(std::integral auto value) const { return internal::Cat(value); }
  std::string operator()(double value) const {
    char text[32];
    return {text, wide ? std::to_chars(text, std::end(text), value).ptr
                       : std::to_chars(text, std::end(text), static_cast<float>(value)).ptr};
  }
  std::string operator()(std::complex<double> value) const {
    return internal::Cat((*this)(value.real()), std::signbit(value.imag()) ? "" : "+",
                         (*this)(value.imag()), "i");
  }

  bool wide;
};

}  // namespace

absl::StatusOr<Element> ReadElement(const DenseHostTensor& tensor, int64_t index) {
  if (index < 0 || index >= tensor.num_elements()) {
    return absl::OutOfRangeError(
        internal::Cat(tensor.dtype(), ToString(tensor.shape()), " has no element ", index));
  }
  int64_t offset = 0;
  for (size_t dim = tensor.shape().size(); dim-- > 0; index /= tensor.shape()[dim]) {
    offset += index % tensor.shape()[dim] * tensor.strides()[dim];
  }
  const internal::DTypeRow& row = internal::RowOf(tensor.dtype());
  const int64_t bit = offset * row.bits;
  return Decode(row, static_cast<const char*>(tensor.data()) + bit / 8, static_cast<int>(bit % 8));
}

std::string ToString(const AnyTensor& tensor, int64_t max_elements) {
  const auto* dense = tensor.As<DenseHostTensor>();
  const auto* strings = tensor.As<StringHostTensor>();
  if (dense == nullptr && strings == nullptr) {
    return internal::Cat(tensor.Describe(), " (", tensor.type().name(), ")");
  }
  const int64_t count = dense != nullptr ? dense->num_elements() : std::ssize(strings->strings());
  const Printer printer{internal::RowOf(tensor.dtype()).format.exponent_bits > 8};
  std::string text = tensor.Describe() + " {";
  for (int64_t i = 0; i < count; ++i) {
    if (i != 0) text += ", ";
    if (i >= max_elements) return text + "...}";
    text += dense != nullptr ? std::visit(printer, *ReadElement(*dense, i))
                             : internal::Cat("\"", absl::CHexEscape(strings->strings()[i]), "\"");
  }
  return text + "}";
}

}  // namespace gangway
