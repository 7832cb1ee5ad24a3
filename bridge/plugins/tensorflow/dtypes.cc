#include "dtypes.h"

#include <algorithm>
#include <array>
#include <cstddef>

namespace gangway::tf {
namespace {

// Indexed by TF_DataType.
constexpr auto kTypes = std::to_array<DType>({
    {TF_DataType{}, "unknown"},
    {TF_FLOAT, "float32", {kDLFloat, 32, 1}},
    {TF_DOUBLE, "float64", {kDLFloat, 64, 1}},
    {TF_INT32, "int32", {kDLInt, 32, 1}},
    {TF_UINT8, "uint8", {kDLUInt, 8, 1}},
    {TF_INT16, "int16", {kDLInt, 16, 1}},
    {TF_INT8, "int8", {kDLInt, 8, 1}},
    {TF_STRING, "string"},
    {TF_COMPLEX64, "complex64", {kDLComplex, 64, 1}},
    {TF_INT64, "int64", {kDLInt, 64, 1}},
    {TF_BOOL, "bool", {kDLBool, 8, 1}},
    {TF_QINT8, "qint8"},
    {TF_QUINT8, "quint8"},
    {TF_QINT32, "qint32"},
    {TF_BFLOAT16, "bfloat16", {kDLBfloat, 16, 1}},
    {TF_QINT16, "qint16"},
    {TF_QUINT16, "quint16"},
    {TF_UINT16, "uint16", {kDLUInt, 16, 1}},
    {TF_COMPLEX128, "complex128", {kDLComplex, 128, 1}},
    {TF_HALF, "float16", {kDLFloat, 16, 1}},
    {TF_RESOURCE, "resource"},
    {TF_VARIANT, "variant"},
    {TF_UINT32, "uint32", {kDLUInt, 32, 1}},
    {TF_UINT64, "uint64", {kDLUInt, 64, 1}},
    {TF_FLOAT8_E5M2, "float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {TF_FLOAT8_E4M3FN, "float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {TF_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {TF_FLOAT8_E4M3B11FNUZ, "float8_e4m3b11fnuz", {kDLFloat8_e4m3b11fnuz, 8, 1}},
    {TF_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    // TensorFlow pads these to a byte each, where DLPack's are packed.
    {TF_INT4, "int4"},
    {TF_UINT4, "uint4"},
});
static_assert(std::ranges::all_of(kTypes, [](const DType& t) { return &kTypes[t.type] == &t; }));

constexpr auto kDenseTypes = [] {
  std::array<DLDataType, std::ranges::count_if(kTypes, &DType::is_dense)> dense{};
  size_t count = 0;
  for (const DType& entry : kTypes) {
    if (entry.is_dense()) dense[count++] = entry.dense;
  }
  return dense;
}();

}  // namespace

const DType& Describe(TF_DataType type) {
  const auto index = static_cast<size_t>(type);
  return kTypes[index < kTypes.size() ? index : 0];
}

std::optional<TF_DataType> FindType(DLDataType dtype) {
  if (dtype.lanes != 1) return std::nullopt;
  for (const DType& entry : kTypes) {
    if (entry.is_dense() && entry.dense.code == dtype.code && entry.dense.bits == dtype.bits) {
      return entry.type;
    }
  }
  return std::nullopt;
}

std::optional<TF_DataType> FindType(std::string_view name) {
  if (name == "float") return TF_FLOAT;
  if (name == "double") return TF_DOUBLE;
  if (name == "half") return TF_HALF;
  for (const DType& entry : std::span(kTypes).subspan(1)) {
    if (name == entry.name) return entry.type;
  }
  return std::nullopt;
}

std::span<const DLDataType> DenseTypes() { return kDenseTypes; }

}  // namespace gangway::tf
