// PyTorch's device of the type PrivateUse1, made of one of a runtime's added kinds:
//
//   - device_memory: its storages
//   - device_hooks: what PyTorch asks of any accelerator, such as streams and generators
//   - device_ops: which ops go through the runtime, and the few that are the device's own
//   - device_fallback: running PyTorch's CPU kernels on its tensors
//   - device_autocast: the host's rules of autocast
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_H_

#include <ATen/core/Generator.h>

#include "interception.h"

namespace gangway::pytorch {

// Set once, before any tensor is on the device.
struct RegisteredDevice {
  gw_framework_device* table;
  Interception* interception;
};
inline constinit RegisteredDevice registered_device = {};

// Calls one of the table's functions, and throws its error.
template <typename Function, typename... Args>
void CallDevice(Function gw_framework_device::* function, Args... args) {
  Failure failure;
  gw_framework_device* table = registered_device.table;
  failure.ThrowIf((table->*function)(table, args..., &failure));
}

// See gw_front_end::add_device.
void AddDevice(Interception& interception, gw_framework_device& table);

// ---- In device_hooks.cc ----

void RegisterHooks();
// With its index, which is checked.
c10::Device Resolved(c10::Device device);
// The one that the host's kernels draw on for it.
at::Generator OnHost(const at::Generator& generator);

// ---- In device_ops.cc and device_autocast.cc ----

void RegisterOps();
// It keeps the bytes that still fit.
void ResizeStorage(const c10::Storage& storage, size_t size);
void RegisterAutocast();

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_H_
