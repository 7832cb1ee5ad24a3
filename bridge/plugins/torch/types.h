// Dtypes and devices, between DLPack and PyTorch.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_

#include <ATen/core/ATen_fwd.h>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <atomic>
#include <optional>
#include <span>
#include <string_view>

#include "gangway/plugin_abi.h"

namespace gangway::pytorch {

// The dtypes that both have.
std::span<const DLDataType> SharedDtypes();

// Each fails if PyTorch has no such thing.
c10::ScalarType ToTorch(DLDataType dtype);
c10::Device ToTorch(DLDevice device);

std::optional<DLDataType> ToDlpack(c10::ScalarType dtype);
// The front end's device of the type PrivateUse1, whose memory is Gangway's.
struct OwnDevice {
  DLDeviceType type;
  // The first takes `memory.owner` unless it fails. The second is as Pin.
  c10::Storage (*wrap)(const gw_memory& memory);
  void (*pin)(const c10::Storage& storage, gw_memory* memory);
};
inline constinit std::atomic<const OwnDevice*> own_device = nullptr;

inline bool IsOwn(c10::Device device) { return device.is_privateuseone() && own_device != nullptr; }

// Any device but that or a CUDA one counts as the host: its tensors are opaque.
inline DLDevice ToDlpack(c10::Device device) {
  if (IsOwn(device)) return {own_device.load()->type, std::max<int32_t>(device.index(), 0)};
  return device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0};
}

// By Python's names, such as "float32" and "qint8".
std::optional<c10::ScalarType> DtypeNamed(std::string_view name);
std::string_view DtypeName(c10::ScalarType dtype);

// It borrows the text.
inline gw_value TextValue(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  return {GW_VALUE_STRING, {.string = {text.data(), text.size()}}};
}
// A dtype that Gangway lacks, or packs where PyTorch does not, goes by PyTorch's name for it.
gw_value DtypeValue(c10::ScalarType dtype);
gw_value NumberValue(const c10::Scalar& number);

// Python's names for c10::Layout and c10::MemoryFormat, each in the order of its enum.
inline constexpr std::string_view kLayoutNames[] = {"strided",    "sparse_coo", "sparse_csr",
                                                    "mkldnn",     "sparse_csc", "sparse_bsr",
                                                    "sparse_bsc", "jagged"};
inline constexpr std::string_view kMemoryFormatNames[] = {"contiguous_format", "preserve_format",
                                                          "channels_last", "channels_last_3d"};

// A rank-0 host tensor that takes part in type promotion as a Python number does.
at::Tensor WrappedNumber(const c10::Scalar& number);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_
