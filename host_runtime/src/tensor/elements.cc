#include "gangway/elements.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "absl/strings/escaping.h"
#include "dtype_table.h"
#include "gangway/string_tensor.h"
#include "host_runtime/internal/base/status.h"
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

// For a format with IEEE's infinities. Rounds to the nearest, and a tie to even.
uint64_t FromDouble(double value, const internal::FloatFormat& format, int width) {
  const int fraction_bits = width - 1 - format.exponent_bits;
  const uint64_t sign = uint64_t{std::signbit(value)} << (width - 1);
  const uint64_t infinity = llvm::maskTrailingOnes<uint64_t>(format.exponent_bits) << fraction_bits;
  if (std::isnan(value)) return infinity | uint64_t{1} << (fraction_bits - 1);
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  if (exponent > format.bias) return sign | infinity;
  // The significand's leading bit, and any carry from rounding, add to the exponent.
  const uint64_t significand = std::llrint(std::ldexp(std::abs(value), fraction_bits - exponent));
  return sign |
         ((static_cast<uint64_t>(exponent + format.bias - 1) << fraction_bits) + significand);
}

// False if the dtype cannot hold it.
bool Encode(const internal::DTypeRow& row, const Element& element, char* bytes) {
  const auto put = [&](uint64_t bits, int width, int part) {
    std::memcpy(bytes + part * width / 8, &bits, width / 8);
    return true;
  };
  const auto* integer = std::get_if<int64_t>(&element);
  const auto* flag = std::get_if<bool>(&element);
  if (row.code == kDLBool) return flag != nullptr && put(*flag ? 1 : 0, row.bits, 0);
  if (row.code == kDLInt || row.code == kDLUInt) {
    const auto* natural = std::get_if<uint64_t>(&element);
    if (natural == nullptr && (integer == nullptr || (*integer < 0 && row.code == kDLUInt)))
      return false;
    const uint64_t bits = natural != nullptr ? *natural : *integer;
    const uint64_t magnitude = integer != nullptr && *integer < 0 ? ~bits : bits;
    return llvm::isUIntN(row.bits - (row.code == kDLInt ? 1 : 0), magnitude) &&
           put(bits, row.bits, 0);
  }
  if (flag != nullptr || row.format.exponent_bits == 0 ||
      row.format.specials != internal::Specials::kIeee) {
    return false;
  }
  const auto widen = []<typename T>(T value) {
    using Part = std::conditional_t<std::integral<T>, double, T>;
    return std::complex<double>(static_cast<Part>(value));
  };
  const std::complex<double> number = std::visit(widen, element);
  const int width = row.code == kDLComplex ? row.bits / 2 : row.bits;
  put(FromDouble(number.real(), row.format, width), width, 0);
  return row.code == kDLComplex ? put(FromDouble(number.imag(), row.format, width), width, 1)
                                : !std::holds_alternative<std::complex<double>>(element);
}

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

absl::StatusOr<DenseHostTensor> FromElements(DType dtype, Dims shape,
                                             absl::Span<const Element> elements) {
  const internal::DTypeRow& row = internal::RowOf(dtype);
  std::string bytes(elements.size() * row.bits / 8, '\0');
  for (size_t i = 0; i < elements.size(); ++i) {
    if (row.bits < 8 || !Encode(row, elements[i], &bytes[i * row.bits / 8])) {
      return internal::InvalidArgument("cannot make a tensor of ", dtype, " from the number ",
                                       std::visit(Printer{true}, elements[i]));
    }
  }
  return DenseHostTensor::FromBytes(dtype, shape, bytes.data(), bytes.size());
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
