// Element types: every DLPack 1.3 dtype, strings, and values with no dense form.
#ifndef GANGWAY_DTYPE_H_
#define GANGWAY_DTYPE_H_

#include <dlpack/dlpack.h>

#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/types/span.h"

namespace gangway {

enum class DType : uint8_t {
  kBool,
  kInt1,
  kInt2,
  kInt4,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt1,
  kUInt2,
  kUInt4,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat4E2M1Fn,
  kFloat6E2M3Fn,
  kFloat6E3M2Fn,
  kFloat8E3M4,
  kFloat8E4M3,
  kFloat8E4M3B11Fnuz,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kHandle,  // DLPack's 64-bit opaque handle: plain bytes to Gangway
  kString,
  kOpaque,  // a legacy value with no dense form, such as a resource
};

absl::Span<const DType> AllDTypes();

// "float32", "float8_e4m3fn", "string".
std::string_view Name(DType dtype);
std::optional<DType> DTypeNamed(std::string_view name);

// Bits per element. Types under 8 bits are packed, first element in the lowest bits. Zero for
// strings and opaque values.
int BitWidth(DType dtype);

// Whether a dense tensor can hold it.
inline bool IsDense(DType dtype) { return dtype != DType::kString && dtype != DType::kOpaque; }

// Nothing if the other side has no such type.
std::optional<DLDataType> ToDLPack(DType dtype);
std::optional<DType> DTypeFromDLPack(DLDataType dtype);

// The dtype of a C++ element type.
template <typename T>
inline constexpr DType kDTypeOf = [] {
  static_assert(sizeof(T) == 0, "no dtype matches this type; use a fixed-width one");
  return DType::kOpaque;
}();
// clang-format off
template <> inline constexpr DType kDTypeOf<bool> = DType::kBool;
template <> inline constexpr DType kDTypeOf<int8_t> = DType::kInt8;
template <> inline constexpr DType kDTypeOf<int16_t> = DType::kInt16;
template <> inline constexpr DType kDTypeOf<int32_t> = DType::kInt32;
template <> inline constexpr DType kDTypeOf<int64_t> = DType::kInt64;
template <> inline constexpr DType kDTypeOf<uint8_t> = DType::kUInt8;
template <> inline constexpr DType kDTypeOf<uint16_t> = DType::kUInt16;
template <> inline constexpr DType kDTypeOf<uint32_t> = DType::kUInt32;
template <> inline constexpr DType kDTypeOf<uint64_t> = DType::kUInt64;
template <> inline constexpr DType kDTypeOf<float> = DType::kFloat32;
template <> inline constexpr DType kDTypeOf<double> = DType::kFloat64;
template <> inline constexpr DType kDTypeOf<std::complex<float>> = DType::kComplex64;
template <> inline constexpr DType kDTypeOf<std::complex<double>> = DType::kComplex128;
// clang-format on

template <typename Sink>
void AbslStringify(Sink& sink, DType dtype) {
  sink.Append(Name(dtype));
}

}  // namespace gangway

#endif  // GANGWAY_DTYPE_H_
