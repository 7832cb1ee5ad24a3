// An op's schema, as gw_plugin::describe_op gives it.
#include <algorithm>
#include <vector>

#include "dispatch.h"
#include "op.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

uint32_t ValueKind(Kind kind) {
  switch (kind) {
    case Kind::kInt:
      return GW_VALUE_INT;
    case Kind::kFloat:
      return GW_VALUE_FLOAT;
    case Kind::kBool:
      return GW_VALUE_BOOL;
    case Kind::kScalar:
      return GW_VALUE_COMPLEX;
    case Kind::kString:
    case Kind::kLayout:
    case Kind::kMemoryFormat:
      return GW_VALUE_STRING;
    case Kind::kDtype:
      return GW_VALUE_DTYPE;
    case Kind::kDevice:
      return GW_VALUE_DEVICE;
    case Kind::kUnsupported:
      return GW_VALUE_NONE;
    default:
      return GW_VALUE_TENSOR;  // which generators, storages and objects cross in
  }
}

std::vector<gw_value> ChoicesFor(Kind kind) {
  std::vector<gw_value> choices;
  if (kind == Kind::kLayout)
    std::ranges::transform(kLayoutNames, std::back_inserter(choices), TextValue);
  if (kind == Kind::kMemoryFormat)
    std::ranges::transform(kMemoryFormatNames, std::back_inserter(choices), TextValue);
  for (int i = 0; kind == Kind::kDtype && i < static_cast<int>(c10::ScalarType::Undefined); ++i)
    choices.push_back(DtypeValue(static_cast<c10::ScalarType>(i)));
  return choices;
}

gw_value DefaultItem(const c10::IValue& value) {
  if (value.isString()) return TextValue(value.toStringView());
  if (value.isDevice()) return {GW_VALUE_DEVICE, {.device = ToDlpack(value.toDevice())}};
  return value.isScalar() ? NumberValue(value.toScalar()) : gw_value{};
}

void DescribeParameter(const c10::Argument& argument, gw_schema_sink* sink,
                       void (*add)(gw_schema_sink*, const gw_parameter*)) {
  const Parameter parameter = Digest(argument);
  const std::vector<gw_value> choices = ChoicesFor(parameter.kind);
  gw_parameter described = {
      .struct_size = sizeof(gw_parameter),
      .name = argument.name().c_str(),
      .kind = ValueKind(parameter.kind),
      .length = parameter.item_type ? static_cast<size_t>(argument.N().value_or(0)) : 0,
      .choices = choices.data(),
      .num_choices = choices.size()};
  if (parameter.item_type) described.flags |= GW_PARAMETER_LIST;
  if (parameter.optional || parameter.optional_items) described.flags |= GW_PARAMETER_OPTIONAL;
  if (argument.kwarg_only()) described.flags |= GW_PARAMETER_NAMED;
  if (parameter.written) described.flags |= GW_PARAMETER_WRITTEN;

  gw_value otherwise{};
  std::vector<gw_value> items;
  if (const std::optional<c10::IValue>& value = argument.default_value()) {
    if (value->isList())
      std::ranges::transform(value->toListRef(), std::back_inserter(items), DefaultItem);
    otherwise = value->isList() ? gw_value{GW_VALUE_LIST, {.list = {items.data(), items.size()}}}
                                : DefaultItem(*value);
    described.otherwise = &otherwise;
  }
  add(sink, &described);
}

}  // namespace

void DescribeOp(const gw_op& op, gw_schema_sink* sink) {
  for (const c10::Argument& each : op.schema.arguments())
    DescribeParameter(each, sink, sink->add_parameter);
  for (const c10::Argument& each : op.schema.returns())
    DescribeParameter(each, sink, sink->add_result);
}

}  // namespace gangway::pytorch
