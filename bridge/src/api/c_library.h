// The parts of a gw_kernel_library, as the rest of Gangway takes them.
#ifndef GANGWAY_BRIDGE_SRC_API_C_LIBRARY_H_
#define GANGWAY_BRIDGE_SRC_API_C_LIBRARY_H_

#include "bridge/src/dispatch/core.h"
#include "c_objects.h"
#include "gangway/kernel_abi.h"

namespace gangway::internal {

// What a function of the library has returned. `why` may be null.
inline absl::Status StatusFromC(gw_code code, const char* why) {
  if (code == GW_OK) return absl::OkStatus();
  const bool known = code > GW_OK && code <= GW_UNAUTHENTICATED;
  return {static_cast<absl::StatusCode>(known ? code : GW_UNKNOWN),
          why != nullptr ? why : "it gave no reason"};
}

// ---- In c_devices.cc ----

DeviceKind DeviceKindFromC(const gw_device_kind& from);
absl::Status OpenDeviceKind(const gw_device_kind& kind);

// ---- In c_kernels.cc ----

Kernel KernelFromC(Core& core, const gw_kernel& kernel);

// ---- In c_tensor_types.cc ----

absl::Status AddTypeFromC(Core& core, const gw_tensor_type& type);
absl::Status AddConversionFromC(Core& core, const gw_conversion& conversion);

// See gw_tensor_from_object.
absl::StatusOr<AnyTensor> TensorOfObject(Core& core, std::string_view type, void* object,
                                         const DLTensor& description);
// Fails unless the tensor is of a gw_tensor_type.
absl::StatusOr<void*> ObjectOf(const AnyTensor& tensor);

// A view of the buffer, if all of its elements are in there.
absl::StatusOr<DenseTensor> ViewIn(const Ref<Buffer>& buffer, const DLTensor& view);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_API_C_LIBRARY_H_
