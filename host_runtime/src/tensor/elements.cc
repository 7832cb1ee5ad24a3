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

double ToDouble(uint64_t bits, llvm::APFloat::Semantics format, int width) {
  llvm::APFloat value(llvm::APFloat::EnumToSemantics(format), llvm::APInt(width, bits));
  // APFloat widens the NaN of a format with no mantissa to infinity.
  if (value.isNaN()) return std::copysign(std::nan(""), value.isNegative() ? -1 : 1);
  bool inexact = false;
  value.convert(llvm::APFloat::IEEEdouble(), llvm::APFloat::rmNearestTiesToEven, &inexact);
  return value.convertToDouble();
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
  std::string operator()(std::integral auto value) const { return absl::StrCat(value); }
  std::string operator()(double value) const {
    char text[32];
    return {text, wide ? std::to_chars(text, std::end(text), value).ptr
                       : std::to_chars(text, std::end(text), static_cast<float>(value)).ptr};
  }
  std::string operator()(std::complex<double> value) const {
    return absl::StrCat((*this)(value.real()), std::signbit(value.imag()) ? "" : "+",
                        (*this)(value.imag()), "i");
  }

  bool wide;
};

}  // namespace

absl::StatusOr<Element> ReadElement(const DenseHostTensor& tensor, int64_t index) {
  if (index < 0 || index >= tensor.num_elements()) {
    return absl::OutOfRangeError(
        absl::StrCat(tensor.dtype(), ToString(tensor.shape()), " has no element ", index));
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
    return absl::StrCat(tensor.Describe(), " (", tensor.type().name(), ")");
  }
  const int64_t count = dense != nullptr ? dense->num_elements() : std::ssize(strings->strings());
  const Printer printer{internal::RowOf(tensor.dtype()).format == llvm::APFloat::S_IEEEdouble};
  std::string text = tensor.Describe() + " {";
  for (int64_t i = 0; i < count; ++i) {
    if (i != 0) text += ", ";
    if (i >= max_elements) return text + "...}";
    text += dense != nullptr ? std::visit(printer, *ReadElement(*dense, i))
                             : absl::StrCat("\"", absl::CHexEscape(strings->strings()[i]), "\"");
  }
  return text + "}";
}

}  // namespace gangway
