#include "catalog.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>
#include <ranges>

#include "sessions.h"

namespace gangway::onnx {
namespace {

const Schema kSchemas[] = {
#include "ops.inc"
};

gw_value ItemOf(char kind, std::string_view text) {
  gw_value value = {GW_VALUE_STRING, {.string = {text.begin(), text.size()}}};
  if (kind == 'i') std::from_chars(text.begin(), text.end(), (value = {GW_VALUE_INT}).as.integer);
  if (kind == 'f') std::from_chars(text.begin(), text.end(), (value = {GW_VALUE_FLOAT}).as.real);
  return value;
}

void DescribeInput(const Input& input, gw_schema_sink* sink) {
  static constexpr gw_value kNone = {};
  static constexpr gw_value kNoItems = {GW_VALUE_LIST};
  gw_parameter parameter = {.struct_size = sizeof(gw_parameter), .name = input.name};
  if (input.type != nullptr) {
    parameter.kind = GW_VALUE_TENSOR;
    parameter.flags = GW_PARAMETER_MAKES_TENSOR;
    parameter.dtype_from = input.type;
    if (input.element != 0) parameter.dtype = ElementTypeNumbered(input.element).dtype;
  }
  if (input.arity == '?') {
    parameter.flags |= GW_PARAMETER_OPTIONAL;
    parameter.otherwise = &kNone;
  } else if (input.arity == '*') {
    parameter.flags |= GW_PARAMETER_LIST | GW_PARAMETER_VARIADIC | GW_PARAMETER_OPTIONAL;
    parameter.otherwise = &kNoItems;
  }
  sink->add_parameter(sink, &parameter);
}

void DescribeAttribute(const Attribute& attribute, gw_schema_sink* sink) {
  const auto kind = static_cast<char>(std::tolower(attribute.kind));
  const bool is_list = kind != attribute.kind;
  std::vector<gw_value> items;
  gw_value otherwise = {};
  if (attribute.otherwise != nullptr && is_list) {
    for (const auto item : std::views::split(std::string_view(attribute.otherwise), ','))
      items.push_back(ItemOf(kind, {item.begin(), item.end()}));
    otherwise = {GW_VALUE_LIST, {.list = {items.data(), items.size()}}};
  } else if (attribute.otherwise != nullptr) {
    otherwise = ItemOf(kind, attribute.otherwise);
  }
  gw_parameter parameter = {
      .struct_size = sizeof(gw_parameter),
      .name = attribute.name,
      .kind = kind == 'i' || kind == 'f' || kind == 's' ? ItemOf(kind, "0").kind : 0,
      .flags = GW_PARAMETER_NAMED,
      .otherwise = attribute.use == '!' ? nullptr : &otherwise};
  if (is_list) parameter.flags |= GW_PARAMETER_LIST;
  if (attribute.use != '!' && attribute.otherwise == nullptr)
    parameter.flags |= GW_PARAMETER_OPTIONAL;
  sink->add_parameter(sink, &parameter);
}

}  // namespace

const gw_op& FindOp(std::string_view name) {
  static std::mutex mutex;
  static auto& found = *new std::map<std::string, gw_op, std::less<>>;
  if (!name.starts_with(kOpPrefix)) Fail(GW_NOT_FOUND, "there is no op ", name);
  const std::scoped_lock lock(mutex);
  if (const auto known = found.find(name); known != found.end()) return known->second;
  gw_op op(name.substr(sizeof(kOpPrefix) - 1));
  if (op.domain == "ai.onnx") Fail(GW_NOT_FOUND, "its name is ", kOpPrefix, op.type);
  if (!IsRegistered(op)) Fail(GW_NOT_FOUND, "ONNX Runtime ", ort.version, " has no op ", name);
  return found.emplace(name, std::move(op)).first->second;
}

std::vector<std::string> ListOps() {
  std::vector<std::string> names;
  for (const Schema& schema : kSchemas) {
    if (IsRegistered(gw_op(schema.name))) names.push_back(Cat(kOpPrefix, schema.name));
  }
  return names;
}

void DescribeOp(const gw_op& op, gw_schema_sink* sink) {
  if (op.schema == nullptr) Fail(GW_UNIMPLEMENTED, "it is not one of ONNX's own ops");
  for (const Input& input : op.schema->inputs) DescribeInput(input, sink);
  for (const Attribute& attribute : op.schema->attributes) {
    if (attribute.use != '~') DescribeAttribute(attribute, sink);
  }
  const gw_parameter opset = {.struct_size = sizeof(gw_parameter),
                              .name = "opset",
                              .kind = GW_VALUE_INT,
                              .flags = GW_PARAMETER_NAMED | GW_PARAMETER_INFERRED,
                              .least = op.schema->same_since};
  sink->add_parameter(sink, &opset);
  const gw_parameter result = {
      .struct_size = sizeof(gw_parameter),
      .kind = op.schema->gives_tensors ? GW_VALUE_TENSOR : GW_VALUE_NONE,
      .flags = GW_PARAMETER_FRESH | (op.gives_list() ? uint32_t{GW_PARAMETER_LIST} : 0)};
  for (int i = 0; i < std::max(op.schema->outputs, 1); ++i) sink->add_result(sink, &result);
}

}  // namespace gangway::onnx

gw_op::gw_op(std::string_view name) {
  using gangway::onnx::kSchemas;
  const size_t dot = name.rfind('.');
  if (dot != std::string_view::npos) domain = name.substr(0, dot);
  type = name.substr(domain.empty() ? 0 : dot + 1);
  const auto* found = std::ranges::find(kSchemas, name, &gangway::onnx::Schema::name);
  if (found != std::end(kSchemas)) schema = found;
}

bool gw_op::is_random() const {
  return (domain.empty() && type.starts_with("Random")) || Is("Bernoulli") || Is("Multinomial") ||
         Is("Dropout");
}

char gw_op::KindOf(std::string_view attribute) const {
  if (schema == nullptr) return 0;
  const auto* found =
      std::ranges::find(schema->attributes, attribute, &gangway::onnx::Attribute::name);
  return found != schema->attributes.end() ? found->kind : '\0';
}
