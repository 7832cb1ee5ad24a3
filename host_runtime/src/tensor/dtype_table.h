// The one table that describes every dtype.
#ifndef GANGWAY_HOST_RUNTIME_SRC_TENSOR_DTYPE_TABLE_H_
#define GANGWAY_HOST_RUNTIME_SRC_TENSOR_DTYPE_TABLE_H_

#include <array>
#include <string_view>

#include "gangway/dtype.h"

namespace gangway::internal {

// Which bit patterns of a float are no numbers.
enum class Specials : uint8_t {
  kIeee,          // the highest exponent has the infinities and the NaNs
  kAllOnes,       // but for the sign, is NaN
  kNegativeZero,  // is NaN
  kNone,
};

struct FloatFormat {
  int exponent_bits;
  int bias;
  Specials specials = Specials::kIeee;
};

struct DTypeRow {
  DType dtype;
  std::string_view name;
  DLDataTypeCode code;
  uint8_t bits;
  // Of a float, or of each half of a complex number.
  FloatFormat format = {};
};

inline constexpr auto kDTypeTable = [] {
  using enum DType;
  using enum Specials;
  return std::to_array<DTypeRow>({
      {kBool, "bool", kDLBool, 8},
      {kInt1, "int1", kDLInt, 1},
      {kInt2, "int2", kDLInt, 2},
      {kInt4, "int4", kDLInt, 4},
      {kInt8, "int8", kDLInt, 8},
      {kInt16, "int16", kDLInt, 16},
      {kInt32, "int32", kDLInt, 32},
      {kInt64, "int64", kDLInt, 64},
      {kUInt1, "uint1", kDLUInt, 1},
      {kUInt2, "uint2", kDLUInt, 2},
      {kUInt4, "uint4", kDLUInt, 4},
      {kUInt8, "uint8", kDLUInt, 8},
      {kUInt16, "uint16", kDLUInt, 16},
      {kUInt32, "uint32", kDLUInt, 32},
      {kUInt64, "uint64", kDLUInt, 64},
      {kFloat4E2M1Fn, "float4_e2m1fn", kDLFloat4_e2m1fn, 4, {2, 1, kNone}},
      {kFloat6E2M3Fn, "float6_e2m3fn", kDLFloat6_e2m3fn, 6, {2, 1, kNone}},
      {kFloat6E3M2Fn, "float6_e3m2fn", kDLFloat6_e3m2fn, 6, {3, 3, kNone}},
      {kFloat8E3M4, "float8_e3m4", kDLFloat8_e3m4, 8, {3, 3}},
      {kFloat8E4M3, "float8_e4m3", kDLFloat8_e4m3, 8, {4, 7}},
      {kFloat8E4M3B11Fnuz, "float8_e4m3b11fnuz", kDLFloat8_e4m3b11fnuz, 8, {4, 11, kNegativeZero}},
      {kFloat8E4M3Fn, "float8_e4m3fn", kDLFloat8_e4m3fn, 8, {4, 7, kAllOnes}},
      {kFloat8E4M3Fnuz, "float8_e4m3fnuz", kDLFloat8_e4m3fnuz, 8, {4, 8, kNegativeZero}},
      {kFloat8E5M2, "float8_e5m2", kDLFloat8_e5m2, 8, {5, 15}},
      {kFloat8E5M2Fnuz, "float8_e5m2fnuz", kDLFloat8_e5m2fnuz, 8, {5, 16, kNegativeZero}},
      {kFloat8E8M0Fnu, "float8_e8m0fnu", kDLFloat8_e8m0fnu, 8, {8, 127, kAllOnes}},
      {kBFloat16, "bfloat16", kDLBfloat, 16, {8, 127}},
      {kFloat16, "float16", kDLFloat, 16, {5, 15}},
      {kFloat32, "float32", kDLFloat, 32, {8, 127}},
      {kFloat64, "float64", kDLFloat, 64, {11, 1023}},
      {kComplex32, "complex32", kDLComplex, 32, {5, 15}},
      {kComplex64, "complex64", kDLComplex, 64, {8, 127}},
      {kComplex128, "complex128", kDLComplex, 128, {11, 1023}},
      {kHandle, "handle", kDLOpaqueHandle, 64},
      {kString, "string", kDLOpaqueHandle, 0},
      {kOpaque, "opaque", kDLOpaqueHandle, 0},
  });
}();

// A value outside the enum reads as opaque, which nothing dense accepts.
constexpr const DTypeRow& RowOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < kDTypeTable.size() ? kDTypeTable[index] : kDTypeTable.back();
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_SRC_TENSOR_DTYPE_TABLE_H_
