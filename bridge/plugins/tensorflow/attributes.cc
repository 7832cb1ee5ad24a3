#include "attributes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "dtypes.h"
#include "gangway/sdk/wire.h"
#include "tensors.h"

namespace gangway::tf {

using sdk::wire::Encode;

namespace {

[[noreturn]] void Expected(std::string_view what, const gw_value& value) {
  Reject("expected ", what, ", but got ", KindName(value));
}

float ToFloat(const gw_value& value) {
  if (value.kind != GW_VALUE_FLOAT && value.kind != GW_VALUE_INT) Expected("a float", value);
  const double real =
      value.kind == GW_VALUE_FLOAT ? value.as.real : static_cast<double>(value.as.integer);
  const auto narrowed = static_cast<float>(real);
  if (std::isinf(narrowed) && !std::isinf(real)) Reject(real, " does not fit a float32");
  return narrowed;
}

TF_DataType ToType(const gw_value& value) {
  std::optional<TF_DataType> type;
  if (value.kind == GW_VALUE_DTYPE) {
    type = FindType(value.as.dtype);
    if (!type) {
      Reject(
          "TensorFlow has no such dtype. Give a type that DLPack lacks by its name, "
          "such as \"qint8\" or \"int4\"");
    }
  } else if (value.kind == GW_VALUE_STRING) {
    const std::string_view name = ToView(value.as.string);
    type = FindType(name);
    if (!type) Reject("TensorFlow has no dtype named '", absl::CHexEscape(std::string(name)), "'");
  } else {
    Expected("a dtype or the name of one", value);
  }
  return *type;
}

std::string EncodeShape(std::span<const int64_t> shape) {
  constexpr uint64_t kDim = 2;
  std::string out;
  for (const int64_t size : shape) out += Encode(kDim, Encode(1, size));
  return out;
}

// A TensorShapeProto.
std::string ToShape(const gw_value& value) {
  constexpr uint64_t kUnknownRank = 3;
  if (value.kind == GW_VALUE_NONE) return Encode(kUnknownRank, 1);
  if (value.kind != GW_VALUE_LIST) Expected("a list of sizes, or none", value);
  Shape shape;
  for (const gw_value& item : Flatten(value)) {
    if (item.kind != GW_VALUE_INT && item.kind != GW_VALUE_NONE) Expected("a size", item);
    shape.push_back(item.kind == GW_VALUE_INT ? item.as.integer : -1);
  }
  Shape known = shape;
  std::ranges::replace(known, -1, 1);
  ByteSize(known, 1);  // fails if there can be no such shape
  return EncodeShape(shape);
}

// A TensorProto.
std::string ToTensor(const Context& context, const gw_value& value) {
  enum : uint8_t { kDtype = 1, kShape = 2, kContent = 4, kStrings = 8 };
  if (value.kind != GW_VALUE_TENSOR) Expected("a tensor", value);
  TFE_TensorHandle* handle = FromAbi(value.as.tensor.handle);
  if (handle == nullptr) Reject("the tensor is not in TensorFlow yet");
  const TF_DataType type = TFE_TensorHandleDataType(handle);
  if (type == TF_RESOURCE || type == TF_VARIANT) {
    Reject("a ", TypeName(type), " cannot be an attribute");
  }
  const void* data = HostBytes(context, handle);
  const Shape shape = ShapeOf(handle);
  const size_t count = ByteSize(shape, 1);
  std::string out = Encode(kDtype, type) + Encode(kShape, EncodeShape(shape));
  if (type == TF_STRING) {
    for (const TF_TString& text : std::span(static_cast<const TF_TString*>(data), count))
      out += Encode(kStrings, {TF_StringGetDataPointer(&text), TF_StringGetSize(&text)});
    return out;
  }
  const size_t size = count * TF_DataTypeSize(type);
  if (size > std::numeric_limits<int>::max()) {
    Reject("a tensor attribute must be under 2 GiB. Pass the tensor as an input");
  }
  return out + Encode(kContent, {static_cast<const char*>(data), size});
}

// The type of a function's attribute that its signature does not declare, such as _XlaMustCompile.
std::string NaturalType(const gw_value& value) {
  const SimpleType* found = std::ranges::find(kSimpleTypes, value.kind, &SimpleType::kind);
  return std::string(found != std::end(kSimpleTypes) ? found->name : "string");
}

// One that cannot be found is a bad argument, whatever the reason.
const Op& FindCallee(Catalog& catalog, std::string_view name) {
  try {
    return catalog.Find(name);
  } catch (const sdk::Error& failure) {
    Reject(failure.what());
  }
}

NameAttrList ToFunction(Catalog& catalog, const gw_value& value) {
  const std::span<const gw_value> parts = Flatten(value);
  if (parts.empty() || parts[0].kind != GW_VALUE_STRING) {
    Expected("a function's name, or a list [name, [key, value]...]", value);
  }
  const Op& callee = FindCallee(catalog, ToView(parts[0].as.string));
  CheckCallable(callee);
  NameAttrList out = {callee.def.name};

  for (const gw_value& pair : parts.subspan(1)) {
    const std::span<const gw_value> items = Flatten(pair);
    if (items.size() != 2 || items[0].kind != GW_VALUE_STRING) {
      Expected("a list [key, value] after the function's name", pair);
    }
    const std::string_view key = ToView(items[0].as.string);
    const gw_value& setting = items[1];
    const int index = callee.FindAttr(key);
    if (index < 0 && !key.starts_with('_')) {
      Reject("'", out.name, "' has no attribute '", absl::CHexEscape(std::string(key)), "'");
    }
    const std::string type = index < 0 ? NaturalType(setting) : callee.def.attr[index].type;
    out.attr[std::string(key)] =
        WithPrefix([&] { return ConvertAttribute(catalog, type, setting); }, "'", key, "': ");
  }
  return out;
}

AttrValue::Item ToItem(Catalog& catalog, std::string_view type, const gw_value& value) {
  if (type == "type") return {AttrValue::kType, ToType(value)};
  if (type == "float") return {AttrValue::kFloat, std::bit_cast<uint32_t>(ToFloat(value))};
  if (type == "shape") return {AttrValue::kShape, 0, ToShape(value)};
  if (type == "tensor") return {AttrValue::kTensor, 0, ToTensor(catalog.context(), value)};
  if (type == "func") return {AttrValue::kFunction, 0, ToFunction(catalog, value).Encode()};
  if (type == "int") {
    if (value.kind != GW_VALUE_INT) Expected("an int", value);
    return {AttrValue::kInt, value.as.integer};
  }
  if (type == "bool") {
    if (value.kind != GW_VALUE_BOOL) Expected("a bool", value);
    return {AttrValue::kBool, value.as.integer != 0 ? 1 : 0};
  }
  if (type != "string") Reject("attributes of type '", type, "' are not supported");
  if (value.kind != GW_VALUE_STRING) Expected("a string", value);
  return {AttrValue::kString, 0, std::string(ToView(value.as.string))};
}

}  // namespace

const char* KindName(const gw_value& value) {
  constexpr const char* kNames[] = {
      "none",     "a tensor", "a bool",   "an int", "a float", "a complex number",
      "a string", "a dtype",  "a device", "a list"};
  return value.kind < std::size(kNames) ? kNames[value.kind] : "a value of an unknown kind";
}

AttrValue ConvertAttribute(Catalog& catalog, std::string_view type, const gw_value& value) {
  constexpr std::string_view kList = "list(";
  if (!type.starts_with(kList)) return {{ToItem(catalog, type, value)}};
  type = type.substr(kList.size(), type.size() - kList.size() - 1);
  if (value.kind != GW_VALUE_LIST) Expected(Cat("a list of ", type), value);
  AttrValue list = {.is_list = true};
  for (size_t i = 0; i < value.as.list.size; ++i) {
    list.items.push_back(
        WithPrefix([&] { return ToItem(catalog, type, Flatten(value)[i]); }, "item ", i, ": "));
  }
  return list;
}

void CheckAttribute(const OpDef::AttrDef& def, const AttrValue& value) {
  if (def.has_minimum && value.Is(AttrValue::kInt) && value.items[0].integer < def.minimum) {
    Reject("it is ", Summarise(value), ", but must be at least ", def.minimum);
  }
  if (def.has_minimum && value.is_list && std::ssize(value.items) < def.minimum) {
    Reject("it has ", value.items.size(), " items, but needs at least ", def.minimum);
  }
  if (def.allowed_values.is_set() && !Allows(def.allowed_values, value)) {
    Reject("it is ", Summarise(value), ", but must be one of ", Summarise(def.allowed_values));
  }
}

std::string Summarise(const AttrValue& value) {
  const std::string items =
      absl::StrJoin(value.items, ", ", [](std::string* out, const AttrValue::Item& item) {
        if (item.kind == AttrValue::kType) *out += TypeName(item.integer);
        if (item.kind == AttrValue::kInt) *out += Cat(item.integer);
        if (item.kind == AttrValue::kString) *out += Cat("\"", absl::CHexEscape(item.bytes), "\"");
      });
  return value.is_list ? Cat("[", items, "]") : items;
}

}  // namespace gangway::tf
