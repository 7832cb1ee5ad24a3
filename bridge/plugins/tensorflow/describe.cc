// An op's definition, as gw_plugin::describe_op gives it.
#include <algorithm>
#include <bit>
#include <forward_list>

#include "attributes.h"
#include "dtypes.h"
#include "gangway/sdk/wire.h"

namespace gangway::tf {

using sdk::wire::Field;
using sdk::wire::ReadFields;

namespace {

// An attribute's default, as a caller would give it.
class DefaultValue {
 public:
  explicit DefaultValue(const AttrValue& attr) {
    std::vector<gw_value> items;
    items.reserve(attr.items.size());
    for (const AttrValue::Item& item : attr.items) items.push_back(ItemValue(item));
    value = attr.is_list || items.empty() ? List(std::move(items)) : items.front();
  }

  gw_value value;

 private:
  static gw_value Text(std::string_view text) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
    return {GW_VALUE_STRING, {.string = {text.data(), text.size()}}};
  }

  gw_value List(std::vector<gw_value> items) {
    const std::vector<gw_value>& kept = lists_.emplace_front(std::move(items));
    return {GW_VALUE_LIST, {.list = {kept.data(), kept.size()}}};
  }

  // Of a TensorShapeProto.
  gw_value ShapeValue(std::string_view message) {
    constexpr uint64_t kDim = 2;
    std::vector<gw_value> sizes;
    for (const Field& field : ReadFields(message)) {
      if (field.number != kDim) return {};  // Its rank is unknown.
      const std::vector<Field> dim = ReadFields(field.bytes);
      sizes.push_back(
          {GW_VALUE_INT, {.integer = dim.empty() ? 0 : static_cast<int64_t>(dim[0].integer)}});
    }
    return List(std::move(sizes));
  }

  gw_value ItemValue(const AttrValue::Item& item) {
    switch (item.kind) {
      case AttrValue::kString:
        return Text(item.bytes);
      case AttrValue::kInt:
        return {GW_VALUE_INT, {.integer = item.integer}};
      case AttrValue::kBool:
        return {GW_VALUE_BOOL, {.integer = item.integer}};
      case AttrValue::kFloat:
        return {GW_VALUE_FLOAT,
                {.real = std::bit_cast<float>(static_cast<uint32_t>(item.integer))}};
      case AttrValue::kType:
        return Text(TypeName(item.integer));
      case AttrValue::kShape:
        return ShapeValue(item.bytes);
      default:
        return {};
    }
  }

  std::forward_list<std::vector<gw_value>> lists_;
};

uint32_t ValueKindOf(std::string_view type) {
  if (type.starts_with("list(")) type = type.substr(5, type.size() - 6);
  for (const auto& [name, kind] : kSimpleTypes) {
    if (name == type) return kind;
  }
  return GW_VALUE_NONE;
}

gw_parameter TensorParameter(const OpDef::ArgDef& def) {
  gw_parameter parameter = {.struct_size = sizeof(gw_parameter),
                            .name = def.name.c_str(),
                            .kind = GW_VALUE_TENSOR,
                            .flags = def.is_list() ? uint32_t{GW_PARAMETER_LIST} : 0,
                            .dtype = Describe(def.type).dense,
                            .dtype_from = def.type_attr.c_str()};
  if (def.type != TF_RESOURCE) parameter.flags |= GW_PARAMETER_MAKES_TENSOR;
  return parameter;
}

}  // namespace

void DescribeOp(const OpDef& def, gw_schema_sink* sink) {
  for (const OpDef::ArgDef& input : def.input_arg) {
    const gw_parameter parameter = TensorParameter(input);
    sink->add_parameter(sink, &parameter);
  }
  for (const OpDef::AttrDef& attr : def.attr) {
    const auto follows = [&](const OpDef::ArgDef& input) {
      return attr.name == input.type_attr || attr.name == input.number_attr ||
             attr.name == input.type_list_attr;
    };
    const DefaultValue otherwise(attr.default_value);
    gw_parameter parameter = {
        .struct_size = sizeof(gw_parameter),
        .name = attr.name.c_str(),
        .kind = ValueKindOf(attr.type),
        .flags = GW_PARAMETER_NAMED,
        .otherwise = attr.default_value.is_set() ? &otherwise.value : nullptr};
    if (attr.type.starts_with("list(")) parameter.flags |= GW_PARAMETER_LIST;
    if (std::ranges::any_of(def.input_arg, follows)) parameter.flags |= GW_PARAMETER_INFERRED;
    sink->add_parameter(sink, &parameter);
  }
  for (const OpDef::ArgDef& output : def.output_arg) {
    const gw_parameter result = TensorParameter(output);
    sink->add_result(sink, &result);
  }
}

}  // namespace gangway::tf
