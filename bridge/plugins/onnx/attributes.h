// Arguments as the attributes of a node.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_ATTRIBUTES_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_ATTRIBUTES_H_

#include <string>
#include <string_view>

#include "gangway/plugin_abi.h"

namespace gangway::onnx {

// `kind` is as in catalog.h, or 0 to go by the value.
std::string EncodeAttribute(std::string_view name, char kind, const gw_value& value);
// For a type's name in ONNX, such as "FLOATS". 0 if it is none.
char KindNamed(std::string_view name);

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_ATTRIBUTES_H_
