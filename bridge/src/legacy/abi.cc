#include "abi.h"

#include "gangway/device_kind.h"
#include "gangway/gpu_tensor.h"

namespace gangway::internal {

[[gnu::noinline]] gw_code AbiError::NoteException(const std::exception& exception) {
  Set(this, Cat("the plugin let an exception cross its ABI: ", exception.what()).c_str());
  return GW_INTERNAL;
}

void AbiError::Set(gw_error* self, const char* message) {
  static_cast<AbiError*>(self)->message_ =
      message != nullptr && *message != '\0' ? std::make_unique<std::string>(message) : nullptr;
}

[[gnu::noinline]] absl::Status AbiError::Failure(gw_code code) const {
  const bool known = code > GW_OK && code <= GW_UNAUTHENTICATED;
  return {known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown,
          message_ ? *message_ : "the plugin failed and gave no reason"};
}

absl::StatusOr<Device> FromDLDevice(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return Device::Cpu();
    case kDLCUDA:
    case kDLCUDAManaged:
      return Device::Gpu(device.device_id);
    default:
      if (const int64_t kind = int64_t{device.device_type} - kAddedDeviceTypes;
          kind > Device::kGpu && kind < Device::NumKinds()) {
        return Device::Numbered(kind, device.device_id);
      }
      return InvalidArgument("DLPack device type ", int{device.device_type},
                             " is neither the host nor CUDA. Move the tensor to one of them.");
  }
}

absl::StatusOr<DType> FromDLDataType(DLDataType dtype) {
  if (const std::optional<DType> known = DTypeFromDLPack(dtype)) return *known;
  return InvalidArgument("DLPack dtype (code ", dtype.code, ", ", dtype.bits, " bits, ",
                         dtype.lanes, " lanes) is unknown",
                         dtype.lanes != 1 ? ". Make the lanes a dimension." : "");
}

void DeleteDLPack(DLManagedTensorVersioned* tensor) {
  if (tensor == nullptr || tensor->deleter == nullptr) return;
  GuardedInBackground("the deleter of a DLPack tensor", [&] { tensor->deleter(tensor); });
}

absl::StatusOr<Layout> LayoutOf(const DLTensor& tensor) {
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, Layout::kMaxRank)) {
    return InvalidArgument("rank ", tensor.ndim, " is not between 0 and ", Layout::kMaxRank);
  }
  if (tensor.ndim != 0 && tensor.shape == nullptr) return InvalidArgument("the shape is null");
  const Dims shape(tensor.shape, tensor.ndim);
  return tensor.strides == nullptr ? Layout::Compact(shape)
                                   : Layout::Strided(shape, {tensor.strides, shape.size()});
}

absl::StatusOr<AddressRange> SpanOf(const DLTensor& tensor, DType dtype, const Layout& layout) {
  if (layout.num_elements() == 0) return AddressRange(nullptr, 0);
  if (tensor.data == nullptr)
    return InvalidArgument("it has ", layout.num_elements(), " elements, but null data");
  // No real tensor comes near this, and below it nothing here can overflow.
  constexpr int64_t kLimit = int64_t{1} << 55;
  const auto data = reinterpret_cast<intptr_t>(tensor.data);
  if (layout.begin_offset() > -kLimit && layout.end_offset() < kLimit &&
      tensor.byte_offset < kLimit && data > 0 && data < kLimit * 4) {
    const int64_t first = data + static_cast<int64_t>(tensor.byte_offset);
    const int64_t begin = first + layout.begin_offset() * BitWidth(dtype) / 8;
    const int64_t end = first + (layout.end_offset() * BitWidth(dtype) + 7) / 8;
    if (begin > 0) return AddressRange(reinterpret_cast<const void*>(begin), end - begin);
  }
  return InvalidArgument("shape ", ToString(layout.shape()), " with strides ",
                         ToString(layout.strides()), " reaches outside the address space");
}

AddressRange RangeOf(const Allocation& allocation) {
  return {allocation.data(), allocation.size()};
}

AddressRange RangeOf(const DenseTensor& tensor) {
  const int64_t bits = BitWidth(tensor.dtype());
  const Layout& layout = tensor.layout();
  return {static_cast<const char*>(tensor.data()) + layout.begin_offset() * bits / 8,
          static_cast<size_t>(((layout.end_offset() - layout.begin_offset()) * bits + 7) / 8)};
}

std::pair<size_t, size_t> OffsetsOf(const DenseTensor& tensor) {
  const AddressRange range = RangeOf(tensor);
  const uintptr_t start = RangeOf(*tensor.buffer()->allocation()).begin;
  return {range.begin - start, range.end - start};
}

bool MayOverlap(const DenseTensor& a, const DenseTensor& b) {
  return RangeOf(a).Overlaps(RangeOf(b));
}

bool SameElements(const DenseTensor& a, const DenseTensor& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && SameDims(a.shape(), b.shape()) &&
         SameDims(a.strides(), b.strides());
}

DLTensor Describe(const DenseTensor& tensor, Device device) {
  return {
      .data = const_cast<void*>(tensor.buffer()->data()),
      .device = ToDLDevice(device),
      .ndim = static_cast<int32_t>(tensor.shape().size()),
      .dtype = *ToDLPack(tensor.dtype()),
      .shape = const_cast<int64_t*>(tensor.shape().data()),
      .strides = const_cast<int64_t*>(tensor.strides().data()),
      .byte_offset = tensor.byte_offset(),
  };
}

DLTensor DescribeForCaller(const DenseTensor& tensor, Device device) {
  DLTensor described = Describe(tensor, device);
  described.data = device.is_added() ? tensor.buffer()->handle() : const_cast<void*>(tensor.data());
  if (!device.is_added()) described.byte_offset = 0;
  return described;
}

[[gnu::noinline]] static absl::StatusOr<AnyTensor> OffHost(DenseTensor tensor, Device device) {
  if (device.is_gpu()) return DenseGpuTensor::From(std::move(tensor));
  return DenseDeviceTensor::From(std::move(tensor));
}

[[gnu::flatten]] absl::StatusOr<AnyTensor> OnDevice(DenseTensor tensor, Device device) {
  if (!device.is_host()) [[unlikely]] {
    return OffHost(std::move(tensor), device);
  }
  if (tensor.buffer()->memory_kind() == MemoryKind::kDevice) [[unlikely]] {
    return DenseHostTensor::From(std::move(tensor)).status();
  }
  return AnyTensor(DenseHostTensor(Trusted(), std::move(tensor)));
}

TensorType DenseTypeOn(Device device) {
  if (device.is_host()) return kTypeOf<DenseHostTensor>;
  return device.is_gpu() ? kTypeOf<DenseGpuTensor> : kTypeOf<DenseDeviceTensor>;
}

}  // namespace gangway::internal
