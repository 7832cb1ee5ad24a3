// The conversions between a legacy runtime and Gangway's own tensor types.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_CONVERSIONS_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_CONVERSIONS_H_

#include "gangway/registry.h"
#include "plugin_set.h"

namespace gangway::internal {

// Adds the plugin's tensor type, with its requirements, and the conversions to and from it.
absl::Status AddLegacyConversions(Registry& registry, const LoadedPlugin& loaded);

// For a framework that has been given added devices as its own.
absl::Status AddDeviceConversions(Registry& registry, const LoadedPlugin& loaded,
                                  absl::Span<const Device> devices);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_LEGACY_CONVERSIONS_H_
