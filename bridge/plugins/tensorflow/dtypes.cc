#include "dtypes.h"

#include <algorithm>
#include <array>
#include <cstddef>

namespace gangway::tf {
namespace {

// Indexed by TF_DataType.
constexpr auto kTypes = std::to_array<DType>({
    {"unknown"},
    {"float32", {kDLFloat, 32, 1}},
    {"float64", {kDLFloat, 64, 1}},
    {"int32", {kDLInt, 32, 1}},
    {"uint8", {kDLUInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"string"},
    {"complex64", {kDLComplex, 64, 1}},
    {"int64", {kDLInt, 64, 1}},
    {"bool", {kDLBool, 8, 1}},
    {"qint8"},
    {"quint8"},
    {"qint32"},
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"qint16"},
    {"quint16"},
    {"uint16", {kDLUInt, 16, 1}},
    {"complex128", {kDLComplex, 128, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"resource"},
    {"variant"},
    {"uint32", {kDLUInt, 32, 1}},
    {"uint64", {kDLUInt, 64, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e4m3b11fnuz", {kDLFloat8_e4m3b11fnuz, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    // TensorFlow pads these to a byte each, where DLPack's are packed.
    {"int4"},
    {"uint4"},
    {"int2"},
    {"uint2"},
    {"float4_e2m1fn"},
});

TF_DataType TypeOfEntry(const DType& entry) {
  return static_cast<TF_DataType>(&entry - kTypes.data());
}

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
      return TypeOfEntry(entry);
    }
  }
  return std::nullopt;
}

std::optional<TF_DataType> FindType(std::string_view name) {
  if (name == "float") return TF_FLOAT;
  if (name == "double") return TF_DOUBLE;
  if (name == "half") return TF_HALF;
  for (const DType& entry : std::span(kTypes).subspan(1)) {
    if (name != entry.name) continue;
    // An earlier TensorFlow gives the last ones no size, and would abort on making one.
    const TF_DataType type = TypeOfEntry(entry);
    if (type <= TF_VARIANT || entry.is_dense() || TF_DataTypeSize(type) != 0) return type;
  }
  return std::nullopt;
}

std::span<const DLDataType> DenseTypes() { return kDenseTypes; }

}  // namespace gangway::tf
