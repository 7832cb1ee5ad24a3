// Reads the C API's structs of options. Null gives the defaults.
#ifndef GANGWAY_BRIDGE_SRC_API_C_OPTIONS_H_
#define GANGWAY_BRIDGE_SRC_API_C_OPTIONS_H_

#include "gangway/c_api.h"
#include "gangway/runtime.h"

namespace gangway::internal {

absl::StatusOr<RuntimeOptions> FromC(const gw_runtime_options* options);
absl::StatusOr<PluginOptions> FromC(const gw_plugin_options* options);
absl::StatusOr<CallOptions> FromC(const gw_call_options* options);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_API_C_OPTIONS_H_
