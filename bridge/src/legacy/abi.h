// Translations between Gangway's types and those of DLPack and the plugin ABI.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_ABI_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_ABI_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "address_index.h"
#include "gangway/any_tensor.h"
#include "gangway/plugin_abi.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway::internal {

// Receives the message of one failed call.
class AbiError : public gw_error {
 public:
  AbiError() : gw_error{&Set} {}

  // Calls `function(gw_error*)`. An exception, which the ABI forbids, counts as a failure.
  template <typename Function>
  gw_code Catching(Function function) {
    try {
      return function(this);
    } catch (const std::exception& exception) {
      return NoteException(exception);
    }
  }
  absl::Status ToStatus(gw_code code) const {
    return code == GW_OK ? absl::OkStatus() : Failure(code);
  }

 private:
  static void Set(gw_error* self, const char* message);
  [[gnu::cold]] gw_code NoteException(const std::exception& exception);
  [[gnu::cold]] absl::Status Failure(gw_code code) const;

  std::unique_ptr<std::string> message_;
};

// Calls `function(gw_error*)`, which returns a gw_code.
template <typename Function>
absl::Status CallAbi(Function function) {
  AbiError error;
  return error.ToStatus(error.Catching(function));
}

// Collects what `function(gw_bytes_sink*)` adds.
template <typename Function>
std::vector<std::string> CollectBytes(Function function) {
  struct Sink : gw_bytes_sink {
    std::vector<std::string> strings;
  } sink;
  sink.add = [](gw_bytes_sink* self, gw_bytes bytes) {
    static_cast<Sink*>(self)->strings.emplace_back(std::string_view(bytes.data, bytes.size));
  };
  function(&sink);
  return std::move(sink.strings);
}

// Owns a gw_owner.
class ForeignOwner {
 public:
  explicit ForeignOwner(gw_owner owner) : owner_(owner) {}
  ForeignOwner(ForeignOwner&& other) noexcept : owner_(std::exchange(other.owner_, {})) {}
  ~ForeignOwner() {
    if (owner_.drop != nullptr) owner_.drop(owner_.context);
  }

 private:
  gw_owner owner_;
};

// Its context is the Buffer.
inline gw_owner OwnerOf(Ref<Buffer> buffer) {
  return {buffer.Release(), [](void* held) { Ref<Buffer>::Adopt(static_cast<Buffer*>(held)); }};
}

// An added kind's DLPack device type is its number, past all of DLPack's own.
inline constexpr int32_t kAddedDeviceTypes = 1 << 16;

inline DLDevice ToDLDevice(Device device) {
  if (device.is_host()) [[likely]] {
    return {kDLCPU, 0};
  }
  const auto added = static_cast<DLDeviceType>(kAddedDeviceTypes + device.kind_number());
  return {device.is_gpu() ? kDLCUDA : added, device.ordinal()};
}
absl::StatusOr<Device> FromDLDevice(DLDevice device);
absl::StatusOr<DType> FromDLDataType(DLDataType dtype);

// Calls the deleter, if there is a tensor and it has one.
void DeleteDLPack(DLManagedTensorVersioned* tensor);

// Checks the rank and the pointers, and accepts null strides as compact.
absl::StatusOr<Layout> LayoutOf(const DLTensor& tensor);
// The bytes that a tensor's elements span. Fails if they wrap around the address space.
absl::StatusOr<AddressRange> SpanOf(const DLTensor& tensor, DType dtype, const Layout& layout);
AddressRange RangeOf(const Allocation& allocation);
AddressRange RangeOf(const DenseTensor& tensor);
// The same, from the start of its buffer.
std::pair<size_t, size_t> OffsetsOf(const DenseTensor& tensor);
// Whether any byte lies between the first and last elements of both.
bool MayOverlap(const DenseTensor& a, const DenseTensor& b);
// Whether they are the same elements of the same memory.
bool SameElements(const DenseTensor& a, const DenseTensor& b);

// Borrows the shape and strides.
DLTensor Describe(const DenseTensor& tensor, Device device);
// The same with `data` at the first element, or on an added device its handle.
DLTensor DescribeForCaller(const DenseTensor& tensor, Device device);

// `tensor` as a tensor of that device's dense type.
absl::StatusOr<AnyTensor> OnDevice(DenseTensor tensor, Device device);
TensorType DenseTypeOn(Device device);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_ABI_H_
