// Turns the plugin's options into the configuration of a context that it makes itself.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_OPTIONS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_OPTIONS_H_

#include <string>

#include "gangway/plugin_abi.h"

namespace gangway::tf {

// Returns a serialized ConfigProto. The simple options override "config", whatever their order.
std::string MakeConfig(const gw_create_args& args);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_OPTIONS_H_
