// Converts arguments to TensorFlow attributes, and checks them against an op's definition.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ATTRIBUTES_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ATTRIBUTES_H_

#include <span>
#include <string>
#include <string_view>

#include "catalog.h"

namespace gangway::tf {

// The types of attribute that stand for one kind of value each.
struct SimpleType {
  std::string_view name;
  uint32_t kind;
};
inline constexpr SimpleType kSimpleTypes[] = {{"int", GW_VALUE_INT},
                                              {"float", GW_VALUE_FLOAT},
                                              {"bool", GW_VALUE_BOOL},
                                              {"string", GW_VALUE_STRING},
                                              {"type", GW_VALUE_DTYPE}};

// "an int", "a list" and so on, for messages.
const char* KindName(const gw_value& value);

// The items of a list, or the value itself.
inline std::span<const gw_value> Flatten(const gw_value& value) {
  if (value.kind != GW_VALUE_LIST) return {&value, 1};
  return {value.as.list.items, value.as.list.size};
}

// Converts `value` to an attribute of `type`, which is spelled as in an OpDef: "list(int)", say.
AttrValue ConvertAttribute(Catalog& catalog, std::string_view type, const gw_value& value);

// Checks the definition's minimum and its allowed values.
void CheckAttribute(const OpDef::AttrDef& def, const AttrValue& value);

// Spells out the types and strings in an attribute, for messages.
std::string Summarise(const AttrValue& value);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_ATTRIBUTES_H_
