// The conformance suite for a kind of device. It runs as a plugin's does: see plugin/expect.h.
#ifndef GANGWAY_BRIDGE_TESTING_DEVICE_CHECKS_H_
#define GANGWAY_BRIDGE_TESTING_DEVICE_CHECKS_H_

#include "gangway/kernel_abi.h"
#include "gangway/runtime.h"

namespace gangway::testing {

// One device of a library that `runtime` has loaded.
struct DeviceSubject {
  Runtime& runtime;
  const gw_device_kind& kind;
  int32_t ordinal;
};

struct DeviceCheck {
  const char* name;
  void (*run)(const DeviceSubject& subject);
};

absl::Span<const DeviceCheck> DeviceChecks();

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_DEVICE_CHECKS_H_
