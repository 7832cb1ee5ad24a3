// Sorts a call's arguments into a node's inputs and attributes.
#ifndef GANGWAY_BRIDGE_PLUGINS_ONNX_BINDING_H_
#define GANGWAY_BRIDGE_PLUGINS_ONNX_BINDING_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "catalog.h"

namespace gangway::onnx {

inline constexpr int64_t kMostOutputs = 65536;

// Where a value is in a call: an argument, and then an item of each list.
struct Place {
  const gw_value& In(const gw_call& call) const {
    const gw_value* value = &call.args[path.front()];
    for (size_t i = 1; i < path.size(); ++i) value = &value->as.list.items[path[i]];
    return *value;
  }

  std::string name;  // in the model
  std::vector<size_t> path;
  bool is_outer = false;
};

// It holds for every call of the same kind. See gw_plugin::prepare.
struct Binding {
  explicit Binding(const gw_call& call);

  std::vector<std::string> inputs;  // the node's: the name of one of `values`, or empty
  std::vector<Place> values;        // those, and what its graphs use from outside
  std::vector<Place> attributes;
  std::vector<std::pair<std::string, int64_t>> imports;  // the opsets of its graphs' other domains
  std::optional<int64_t> opset;
  std::optional<int64_t> outputs;
  // Whether its model depends on more than its kind: on an attribute's elements, or on the type of
  // an opaque value.
  bool varies = false;
};

// In attributes.cc. `kind` is as in catalog.h, or 0 to go by the value.
std::string EncodeAttribute(std::string_view name, char kind, const gw_value& value);
// For a type's name in ONNX, such as "FLOATS". 0 if it is none.
char KindNamed(std::string_view name);

inline std::span<const gw_value> ItemsOf(const gw_value& list) {
  return {list.as.list.items, list.as.list.size};
}

}  // namespace gangway::onnx

#endif  // GANGWAY_BRIDGE_PLUGINS_ONNX_BINDING_H_
