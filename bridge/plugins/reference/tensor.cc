#include "tensor.h"

#include <algorithm>
#include <new>

namespace reference {
namespace {

// Enough for other runtimes to share our results.
constexpr std::align_val_t kHostAlignment{64};

constexpr DLDataType kString = {kDLOpaqueHandle, 8, 1};

// clang-format off
constexpr DLDataType kDtypes[] = {
    {kDLBool, 8, 1},
    {kDLInt, 1, 1}, {kDLInt, 2, 1}, {kDLInt, 4, 1},
    {kDLInt, 8, 1}, {kDLInt, 16, 1}, {kDLInt, 32, 1}, {kDLInt, 64, 1},
    {kDLUInt, 1, 1}, {kDLUInt, 2, 1}, {kDLUInt, 4, 1},
    {kDLUInt, 8, 1}, {kDLUInt, 16, 1}, {kDLUInt, 32, 1}, {kDLUInt, 64, 1},
    {kDLBfloat, 16, 1}, {kDLFloat, 16, 1}, {kDLFloat, 32, 1}, {kDLFloat, 64, 1},
    {kDLComplex, 32, 1}, {kDLComplex, 64, 1}, {kDLComplex, 128, 1},
    {kDLFloat8_e3m4, 8, 1}, {kDLFloat8_e4m3, 8, 1}, {kDLFloat8_e4m3b11fnuz, 8, 1},
    {kDLFloat8_e4m3fn, 8, 1}, {kDLFloat8_e4m3fnuz, 8, 1}, {kDLFloat8_e5m2, 8, 1},
    {kDLFloat8_e5m2fnuz, 8, 1}, {kDLFloat8_e8m0fnu, 8, 1},
    {kDLFloat6_e2m3fn, 6, 1}, {kDLFloat6_e3m2fn, 6, 1}, {kDLFloat4_e2m1fn, 4, 1},
};
// clang-format on

std::string DtypeName(DLDataType dtype) {
  if (dtype.code == kDLOpaqueHandle) return "string";
  if (dtype.code == kDLBool) return "bool";
  constexpr const char* kByCode[] = {"int", "uint", "float", "", "bfloat", "complex"};
  return (dtype.code <= kDLComplex ? kByCode[dtype.code] : "float") + std::to_string(dtype.bits);
}

int64_t MultiplyAdd(int64_t a, int64_t b, int64_t c) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    Fail(GW_INVALID_ARGUMENT, "the tensor's size overflows 64 bits");
  }
  return result;
}

}  // namespace

std::string DeviceName(DLDevice device) {
  return (device.device_type == kDLCPU ? "cpu:" : "cuda:") + std::to_string(device.device_id);
}

std::span<const DLDataType> Dtypes() { return kDtypes; }

std::shared_ptr<Allocation> AllocateOnHost(size_t size) {
  auto allocation = std::make_shared<Allocation>();
  if (size == 0) return allocation;
  void* data = ::operator new(size, kHostAlignment, std::nothrow);
  if (data == nullptr) Fail(GW_RESOURCE_EXHAUSTED, "cannot allocate ", size, " bytes on the host");
  allocation->data = static_cast<std::byte*>(data);
  allocation->size = size;
  allocation->free = [data] { ::operator delete(data, kHostAlignment); };
  return allocation;
}

Tensor Tensor::Compact(DLDataType dtype, std::span<const int64_t> shape) {
  Tensor tensor{.dtype = dtype, .shape = {shape.begin(), shape.end()}};
  tensor.strides.resize(shape.size());
  const bool empty = std::ranges::count(shape, 0) != 0;
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] < 0) Fail(GW_INVALID_ARGUMENT, "dimension ", i, " has size ", shape[i]);
    tensor.strides[i] = stride;
    if (!empty) stride = MultiplyAdd(stride, shape[i], 0);
  }
  return tensor;
}

Tensor Tensor::FromStrings(std::span<const int64_t> shape, const gw_bytes* strings) {
  Tensor tensor = Compact(kString, shape);
  tensor.allocation = std::make_shared<Allocation>();
  for (const gw_bytes& string : std::span(strings, tensor.NumElements())) {
    tensor.allocation->strings.emplace_back(string.data, string.data + string.size);
  }
  return tensor;
}

Tensor Tensor::Over(const gw_memory& memory) {
  const DLTensor& source = memory.tensor;
  if (std::ranges::none_of(kDtypes, [&](DLDataType dtype) { return dtype == source.dtype; })) {
    Fail(GW_INVALID_ARGUMENT, "there is no dtype with code ", int{source.dtype.code}, ", ",
         int{source.dtype.bits}, " bits and ", source.dtype.lanes, " lanes");
  }
  if (source.ndim < 0 || source.ndim > kMaxRank) {
    Fail(GW_INVALID_ARGUMENT, "rank ", source.ndim, " is not between 0 and ", kMaxRank);
  }
  Tensor tensor = Compact(source.dtype, {source.shape, static_cast<size_t>(source.ndim)});
  tensor.allocation = std::make_shared<Allocation>();
  tensor.allocation->device = source.device;
  tensor.allocation->data = static_cast<std::byte*>(source.data);
  tensor.allocation->size = memory.allocation_size;
  tensor.allocation->read_only = (memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  tensor.offset = static_cast<int64_t>(source.byte_offset);
  if (tensor.NumElements() == 0) return tensor;

  for (int32_t i = 0; i < source.ndim; ++i) {
    if (source.strides[i] >= 0) {
      tensor.strides[i] = source.strides[i];
    } else if (source.shape[i] > 1) {
      Fail(GW_INVALID_ARGUMENT, tensor, " has a negative stride. Copy it first.");
    }
  }
  if (source.data == nullptr || source.byte_offset > memory.allocation_size ||
      static_cast<size_t>(tensor.Extent()) > memory.allocation_size - source.byte_offset) {
    Fail(GW_INVALID_ARGUMENT, tensor, " lies outside its allocation of ", memory.allocation_size,
         " bytes");
  }
  return tensor;
}

int64_t Tensor::NumElements() const {
  if (std::ranges::count(shape, 0) != 0) return 0;
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

int64_t Tensor::Extent() const {
  if (NumElements() == 0) return 0;
  int64_t elements = 1;
  for (int32_t i = 0; i < rank(); ++i) elements = MultiplyAdd(shape[i] - 1, strides[i], elements);
  return MultiplyAdd(elements, dtype.bits, 7) / 8;
}

int64_t Tensor::Locate(int64_t index) const {
  int64_t position = 0;
  for (int32_t i = rank() - 1; i >= 0; --i) {
    position += index % shape[i] * strides[i];
    index /= shape[i];
  }
  return position;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << DtypeName(tensor.dtype) << '[';
  for (int32_t i = 0; i < tensor.rank(); ++i) out << (i == 0 ? "" : ", ") << tensor.shape[i];
  return out << "] on " << DeviceName(tensor.allocation->device);
}

}  // namespace reference
