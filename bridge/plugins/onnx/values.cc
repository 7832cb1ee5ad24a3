#include "values.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "gangway/sdk/wire.h"

size_t gw_handle::size() const {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
}

namespace gangway::onnx {
namespace {

using sdk::wire::Encode;

// ONNX Runtime has no complex tensors.
constexpr ElementType kElementTypes[] = {
    {1, "float32", {kDLFloat, 32, 1}},
    {2, "uint8", {kDLUInt, 8, 1}},
    {3, "int8", {kDLInt, 8, 1}},
    {4, "uint16", {kDLUInt, 16, 1}},
    {5, "int16", {kDLInt, 16, 1}},
    {6, "int32", {kDLInt, 32, 1}},
    {7, "int64", {kDLInt, 64, 1}},
    {8, "string", {}},
    {9, "bool", {kDLBool, 8, 1}},
    {10, "float16", {kDLFloat, 16, 1}},
    {11, "float64", {kDLFloat, 64, 1}},
    {12, "uint32", {kDLUInt, 32, 1}},
    {13, "uint64", {kDLUInt, 64, 1}},
    {16, "bfloat16", {kDLBfloat, 16, 1}},
    {17, "float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {18, "float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {19, "float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {20, "float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {21, "uint4", {kDLUInt, 4, 1}},
    {22, "int4", {kDLInt, 4, 1}},
    {23, "float4_e2m1fn", {kDLFloat4_e2m1fn, 4, 1}},
    {24, "float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}, 26},
    {25, "uint2", {kDLUInt, 2, 1}, 24},
    {26, "int2", {kDLInt, 2, 1}, 25},
};

// Fields of TypeProto. Each kind has its element type first.
enum : uint8_t { kTensorField = 1, kSequenceField = 4, kMapField = 5, kOptionalField = 9 };

const ElementType& ElementTypeInApi(int number) {
  const ElementType* found = std::ranges::find(kElementTypes, number, &ElementType::api_number);
  if (found == std::end(kElementTypes))
    Fail(GW_UNIMPLEMENTED, "Gangway has no dtype for ONNX Runtime's type ", number);
  return *found;
}

Handle NewTensor(const ElementType& element, std::span<const int64_t> shape) {
  Handle handle(new gw_handle);
  handle->element = &element;
  handle->shape.assign(shape.begin(), shape.end());
  int64_t bits = 128;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(size, 1), &bits))
      Fail(GW_INVALID_ARGUMENT, "its shape is negative or too large");
  }
  return handle;
}

}  // namespace

void Unreference::operator()(gw_handle* handle) const {
  if (handle->references.fetch_sub(1, std::memory_order_acq_rel) == 1) delete handle;
}

Handle Share(gw_handle* handle) {
  handle->references.fetch_add(1, std::memory_order_relaxed);
  return Handle(handle);
}

std::span<const ElementType> ElementTypes() { return kElementTypes; }

const ElementType& ElementTypeOf(DLDataType dtype) {
  for (const ElementType& each : kElementTypes) {
    if (dtype.bits != 0 && std::bit_cast<uint32_t>(each.dtype) == std::bit_cast<uint32_t>(dtype))
      return each;
  }
  Fail(GW_INVALID_ARGUMENT, "ONNX Runtime has no such dtype");
}

const ElementType& ElementTypeNumbered(int number) {
  const ElementType* found = std::ranges::find(kElementTypes, number, &ElementType::number);
  if (found == std::end(kElementTypes))
    Fail(GW_UNIMPLEMENTED, "Gangway has no dtype for ONNX's type ", number);
  return *found;
}

Handle Wrap(const gw_memory& memory) {
  const DLTensor& tensor = memory.tensor;
  if (tensor.device.device_type != kDLCPU || tensor.ndim < 0 || tensor.ndim > kMaxRank)
    Fail(GW_INVALID_ARGUMENT, "it takes only tensors on the host, up to rank ", kMaxRank);
  Handle handle = NewTensor(ElementTypeOf(tensor.dtype), std::span(tensor.shape, tensor.ndim));
  const size_t size = handle->size_bytes();
  if (size != 0 && (tensor.data == nullptr || tensor.byte_offset > memory.allocation_size ||
                    size > memory.allocation_size - tensor.byte_offset)) {
    Fail(GW_INVALID_ARGUMENT, "it lies outside its allocation");
  }
  if (size != 0) handle->data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  handle->read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  handle->value =
      Make<OrtValue>(ort.api->CreateTensorWithDataAsOrtValue, ort.host, handle->data, size,
                     handle->shape.data(), handle->shape.size(), handle->element->ToCreate());
  handle->owner.Take(memory.owner);
  return handle;
}

Handle AdoptTensor(Owned<OrtValue> value) {
  const OrtApi& api = *ort.api;
  const auto info = Make<OrtTensorTypeAndShapeInfo>(api.GetTensorTypeAndShape, value.get());
  Handle handle(new gw_handle);
  handle->element =
      &ElementTypeInApi(Get<ONNXTensorElementDataType>(api.GetTensorElementType, info.get()));
  handle->shape.resize(Get<size_t>(api.GetDimensionsCount, info.get()));
  Check(api.GetDimensions(info.get(), handle->shape.data(), handle->shape.size()));
  if (handle->is_dense()) handle->data = Get<void*>(api.GetTensorMutableData, value.get());
  handle->value = std::move(value);
  return handle;
}

void Inspect(const gw_handle& handle, gw_tensor_info& info) {
  info.device = {kDLCPU, 0};
  info.rank = static_cast<int32_t>(handle.shape.size());
  if (info.rank <= info.shape_capacity) std::ranges::copy(handle.shape, info.shape);
  if (handle.is_dense()) {
    info.form = GW_FORM_DENSE;
    info.flags = handle.references == 1 ? uint32_t{GW_TENSOR_UNALIASED} : 0;
    info.dtype = handle.element->dtype;
    info.storage_id = reinterpret_cast<uintptr_t>(&handle);
  } else if (handle.element != nullptr) {
    info.form = GW_FORM_STRINGS;
  } else {
    info.form = GW_FORM_OPAQUE;
    info.opaque_kind = handle.shape.empty() ? "optional" : "empty sequence";
  }
}

void View(gw_handle& handle, gw_memory& memory) {
  if (!handle.is_dense()) Fail(GW_INVALID_ARGUMENT, "it has no dense memory");
  DLTensor& tensor = memory.tensor;
  tensor.data = handle.data;
  tensor.device = {kDLCPU, 0};
  tensor.dtype = handle.element->dtype;
  tensor.ndim = static_cast<int32_t>(handle.shape.size());
  for (int64_t dim = tensor.ndim - 1, stride = 1; dim >= 0; stride *= tensor.shape[dim--]) {
    tensor.shape[dim] = handle.shape[dim];
    tensor.strides[dim] = stride;
  }
  memory.allocation_size = handle.size_bytes();
  memory.flags = handle.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  memory.owner = {Share(&handle).release(),
                  [](void* held) { Unreference()(static_cast<gw_handle*>(held)); }};
}

Handle MakeStrings(std::span<const int64_t> shape, const gw_bytes* strings) {
  Handle handle = NewTensor(ElementTypeNumbered(kStrings), shape);
  handle->value = Make<OrtValue>(ort.api->CreateTensorAsOrtValue, ort.allocator, shape.data(),
                                 shape.size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  for (size_t i = 0, count = handle->size(); i < count; ++i) {
    std::copy_n(strings[i].data, strings[i].size,
                Get<char*>(ort.api->GetResizedStringTensorElementBuffer, handle->value.get(), i,
                           strings[i].size));
  }
  return handle;
}

std::vector<std::string> ReadStrings(const gw_handle& handle) {
  if (handle.element == nullptr || handle.is_dense())
    Fail(GW_INVALID_ARGUMENT, "it has no strings");
  std::vector<std::string> strings(handle.size());
  for (size_t i = 0; i < strings.size(); ++i) {
    strings[i].resize(Get<size_t>(ort.api->GetStringTensorElementLength, handle.value.get(), i));
    Check(ort.api->GetStringTensorElement(handle.value.get(), strings[i].size(), i,
                                          strings[i].data()));
  }
  return strings;
}

std::string TensorType(int element, const std::vector<int64_t>* shape) {
  std::string dims;
  for (size_t i = 0; shape != nullptr && i < shape->size(); ++i)
    dims += Encode(1, Encode(1, (*shape)[i]));
  return Encode(kTensorField, Encode(1, element) + (shape != nullptr ? Encode(2, dims) : ""));
}

std::string SequenceType(std::string_view item) { return Encode(kSequenceField, Encode(1, item)); }

std::string MapType(int key, std::string_view value) {
  return Encode(kMapField, Encode(1, key) + Encode(2, value));
}

std::string EncodeType(const OrtTypeInfo* type) {
  const OrtApi& api = *ort.api;
  const auto inner = [](auto get, const auto* outer) {
    return EncodeType(Make<OrtTypeInfo>(get, outer).get());
  };
  switch (Get<ONNXType>(api.GetOnnxTypeFromTypeInfo, type)) {
    case ONNX_TYPE_TENSOR: {
      const auto* tensor =
          Get<const OrtTensorTypeAndShapeInfo*>(api.CastTypeInfoToTensorInfo, type);
      return TensorType(
          ElementTypeInApi(Get<ONNXTensorElementDataType>(api.GetTensorElementType, tensor))
              .number);
    }
    case ONNX_TYPE_SEQUENCE: {
      const auto* sequence =
          Get<const OrtSequenceTypeInfo*>(api.CastTypeInfoToSequenceTypeInfo, type);
      return SequenceType(inner(api.GetSequenceElementType, sequence));
    }
    case ONNX_TYPE_MAP: {
      const auto* map = Get<const OrtMapTypeInfo*>(api.CastTypeInfoToMapTypeInfo, type);
      return MapType(Get<ONNXTensorElementDataType>(api.GetMapKeyType, map),
                     inner(api.GetMapValueType, map));
    }
    case ONNX_TYPE_OPTIONAL: {
      const auto* optional =
          Get<const OrtOptionalTypeInfo*>(api.CastTypeInfoToOptionalTypeInfo, type);
      return Encode(kOptionalField, Encode(1, inner(api.GetOptionalContainedTypeInfo, optional)));
    }
    default:
      Fail(GW_UNIMPLEMENTED, "a result is sparse or opaque, and Gangway has no value for that");
  }
}

}  // namespace gangway::onnx
