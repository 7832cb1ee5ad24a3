// Dtypes and devices, between DLPack and PyTorch.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_

#include <ATen/core/ATen_fwd.h>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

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
// Any device but a CUDA one counts as the host: its tensors are opaque.
inline DLDevice ToDlpack(c10::Device device) {
  return device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0};
}

// By Python's names, such as "float32" and "qint8".
std::optional<c10::ScalarType> DtypeNamed(std::string_view name);
std::string_view DtypeName(c10::ScalarType dtype);

// A rank-0 host tensor that takes part in type promotion as a Python number does.
at::Tensor WrappedNumber(const c10::Scalar& number);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_TYPES_H_
