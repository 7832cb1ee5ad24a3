#include "types.h"

#include <ATen/ScalarOps.h>
#include <algorithm>
#include <array>
#include <limits>

#include "error.h"

namespace gangway::pytorch {
namespace {

using c10::ScalarType;

struct Dtype {
  ScalarType type;
  std::string_view name;
  DLDataType dlpack;  // zero if DLPack lacks it
};

// Those that DLPack has come first, the commonest at the top.
constexpr Dtype kDtypes[] = {
    {ScalarType::Float, "float32", {kDLFloat, 32, 1}},
    {ScalarType::Long, "int64", {kDLInt, 64, 1}},
    {ScalarType::BFloat16, "bfloat16", {kDLBfloat, 16, 1}},
    {ScalarType::Half, "float16", {kDLFloat, 16, 1}},
    {ScalarType::Bool, "bool", {kDLBool, 8, 1}},
    {ScalarType::Double, "float64", {kDLFloat, 64, 1}},
    {ScalarType::Int, "int32", {kDLInt, 32, 1}},
    {ScalarType::Short, "int16", {kDLInt, 16, 1}},
    {ScalarType::Char, "int8", {kDLInt, 8, 1}},
    {ScalarType::Byte, "uint8", {kDLUInt, 8, 1}},
    {ScalarType::UInt16, "uint16", {kDLUInt, 16, 1}},
    {ScalarType::UInt32, "uint32", {kDLUInt, 32, 1}},
    {ScalarType::UInt64, "uint64", {kDLUInt, 64, 1}},
    {ScalarType::ComplexHalf, "complex32", {kDLComplex, 32, 1}},
    {ScalarType::ComplexFloat, "complex64", {kDLComplex, 64, 1}},
    {ScalarType::ComplexDouble, "complex128", {kDLComplex, 128, 1}},
    {ScalarType::Float8_e4m3fn, "float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {ScalarType::Float8_e4m3fnuz, "float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {ScalarType::Float8_e5m2, "float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {ScalarType::Float8_e5m2fnuz, "float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {ScalarType::Float8_e8m0fnu, "float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}},
    {ScalarType::Float4_e2m1fn_x2, "float4_e2m1fn_x2"},
    {ScalarType::QInt8, "qint8"},
    {ScalarType::QUInt8, "quint8"},
    {ScalarType::QInt32, "qint32"},
    {ScalarType::QUInt4x2, "quint4x2"},
    {ScalarType::QUInt2x4, "quint2x4"},
    // PyTorch pads these to a byte each, where DLPack's are packed.
    {ScalarType::Int1, "int1"},
    {ScalarType::Int2, "int2"},
    {ScalarType::Int4, "int4"},
    {ScalarType::UInt1, "uint1"},
    {ScalarType::UInt2, "uint2"},
    {ScalarType::UInt4, "uint4"},
};

constexpr auto kShared = [] {
  constexpr size_t kCount =
      std::ranges::count_if(kDtypes, [](const Dtype& dtype) { return dtype.dlpack.bits != 0; });
  std::array<DLDataType, kCount> shared{};
  for (size_t i = 0; i < kCount; ++i) shared[i] = kDtypes[i].dlpack;
  return shared;
}();

}  // namespace

std::span<const DLDataType> SharedDtypes() { return kShared; }

ScalarType ToTorch(DLDataType dtype) {
  for (size_t i = 0; i < kShared.size(); ++i) {
    if (kShared[i].code == dtype.code && kShared[i].bits == dtype.bits && dtype.lanes == 1) {
      return kDtypes[i].type;
    }
  }
  Fail(GW_INVALID_ARGUMENT, "PyTorch has no dtype with DLPack code ", int{dtype.code}, ", ",
       int{dtype.bits}, " bits and ", dtype.lanes, " lanes");
}

c10::Device ToTorch(DLDevice device) {
  if (device.device_type == kDLCPU) return c10::kCPU;
  if (const OwnDevice* own = own_device; own != nullptr && device.device_type == own->type)
    return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(device.device_id)};
  if (device.device_type != kDLCUDA || device.device_id < 0 ||
      device.device_id > std::numeric_limits<c10::DeviceIndex>::max()) {
    Fail(GW_INVALID_ARGUMENT, "PyTorch has no device of DLPack type ",
         static_cast<int>(device.device_type), " and id ", device.device_id);
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

std::optional<DLDataType> ToDlpack(ScalarType dtype) {
  static constexpr auto kByType = [] {
    std::array<DLDataType, 256> table{};
    for (const Dtype& each : kDtypes) table[static_cast<uint8_t>(each.type)] = each.dlpack;
    return table;
  }();
  const DLDataType shared = kByType[static_cast<uint8_t>(dtype)];
  return shared.bits != 0 ? std::optional(shared) : std::nullopt;
}

std::optional<ScalarType> DtypeNamed(std::string_view name) {
  const Dtype* found = std::ranges::find(kDtypes, name, &Dtype::name);
  if (found == std::end(kDtypes)) return std::nullopt;
  return found->type;
}

std::string_view DtypeName(ScalarType dtype) {
  const Dtype* found = std::ranges::find(kDtypes, dtype, &Dtype::type);
  return found != std::end(kDtypes) ? found->name : c10::toString(dtype);
}

static_assert(kLayoutNames[static_cast<int>(c10::kMkldnn)] == "mkldnn" &&
              kLayoutNames[static_cast<int>(c10::kJagged)] == "jagged" &&
              kMemoryFormatNames[static_cast<int>(c10::MemoryFormat::ChannelsLast)] ==
                  "channels_last");

gw_value DtypeValue(ScalarType dtype) {
  const std::optional<DLDataType> shared = ToDlpack(dtype);
  return shared ? gw_value{GW_VALUE_DTYPE, {.dtype = *shared}} : TextValue(DtypeName(dtype));
}

gw_value NumberValue(const c10::Scalar& number) {
  if (number.isBoolean()) return {GW_VALUE_BOOL, {.integer = number.toBool() ? 1 : 0}};
  if (number.isFloatingPoint()) return {GW_VALUE_FLOAT, {.real = number.toDouble()}};
  if (!number.isComplex()) return {GW_VALUE_INT, {.integer = number.toLong()}};
  const c10::complex<double> parts = number.toComplexDouble();
  return {GW_VALUE_COMPLEX, {.complex_parts = {parts.real(), parts.imag()}}};
}

at::Tensor WrappedNumber(const c10::Scalar& number) {
  at::Tensor tensor = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

}  // namespace gangway::pytorch
