#include "attributes.h"

#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dtypes.h"
#include "kernels.h"
#include "tensorflow/c/tf_tstring.h"
#include "tensors.h"

namespace gangway::tf {
namespace {

using tensorflow::AttrValue;

[[noreturn]] void Expected(std::string_view what, const gw_value& value) {
  Reject("expected ", what, ", but got ", KindName(value));
}

void ToFloat(const gw_value& value, AttrValue& out) {
  if (value.kind != GW_VALUE_FLOAT && value.kind != GW_VALUE_INT) Expected("a float", value);
  const double real =
      value.kind == GW_VALUE_FLOAT ? value.as.real : static_cast<double>(value.as.integer);
  const auto narrowed = static_cast<float>(real);
  if (std::isinf(narrowed) && !std::isinf(real)) Reject(real, " does not fit a float32");
  out.set_f(narrowed);
}

void ToType(const gw_value& value, AttrValue& out) {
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
    if (!type) Reject("TensorFlow has no dtype named '", absl::CHexEscape(name), "'");
  } else {
    Expected("a dtype or the name of one", value);
  }
  out.set_type(static_cast<tensorflow::DataType>(*type));
}

void ToShape(const gw_value& value, tensorflow::TensorShapeProto& out) {
  if (value.kind == GW_VALUE_NONE) {
    out.set_unknown_rank(true);
    return;
  }
  if (value.kind != GW_VALUE_LIST) Expected("a list of sizes, or none", value);
  Shape known;
  for (const gw_value& item : Flatten(value)) {
    if (item.kind != GW_VALUE_INT && item.kind != GW_VALUE_NONE) Expected("a size", item);
    const int64_t size = item.kind == GW_VALUE_INT ? item.as.integer : -1;
    out.add_dim()->set_size(size);
    known.push_back(size == -1 ? 1 : size);
  }
  ByteSize(known, 1);  // fails if there can be no such shape
}

void ToTensor(const Context& context, const gw_value& value, tensorflow::TensorProto& out) {
  if (value.kind != GW_VALUE_TENSOR) Expected("a tensor", value);
  TFE_TensorHandle* handle = FromAbi(value.as.tensor.handle);
  if (handle == nullptr) Reject("the tensor is not in TensorFlow yet");
  const TF_DataType type = TFE_TensorHandleDataType(handle);
  if (type == TF_RESOURCE || type == TF_VARIANT) {
    Reject("a ", TypeName(type), " cannot be an attribute");
  }
  const void* data = HostBytes(context, handle);
  const Shape shape = ShapeOf(handle);

  out.set_dtype(static_cast<tensorflow::DataType>(type));
  size_t count = 1;
  for (const int64_t size : shape) {
    out.mutable_tensor_shape()->add_dim()->set_size(size);
    count *= size;
  }
  if (type == TF_STRING) {
    for (const TF_TString& text : std::span(static_cast<const TF_TString*>(data), count)) {
      out.add_string_val(TF_StringGetDataPointer(&text), TF_StringGetSize(&text));
    }
    return;
  }
  const size_t size = count * TF_DataTypeSize(type);
  if (size > std::numeric_limits<int>::max()) {
    Reject("a tensor attribute must be under 2 GiB. Pass the tensor as an input");
  }
  out.set_tensor_content(std::string_view(static_cast<const char*>(data), size));
}

// The type of a function's attribute that its signature does not declare, such as _XlaMustCompile.
const char* NaturalType(const gw_value& value) {
  switch (value.kind) {
    case GW_VALUE_BOOL:
      return "bool";
    case GW_VALUE_INT:
      return "int";
    case GW_VALUE_FLOAT:
      return "float";
    case GW_VALUE_DTYPE:
      return "type";
    default:
      return "string";
  }
}

// One that cannot be found is a bad argument, whatever the reason.
const Op& FindCallee(Catalog& catalog, std::string_view name) {
  try {
    return catalog.Find(name);
  } catch (const sdk::Error& failure) {
    Reject(failure.what());
  }
}

void ToFunction(Catalog& catalog, const gw_value& value, tensorflow::NameAttrList& out) {
  const std::span<const gw_value> parts = Flatten(value);
  if (parts.empty() || parts[0].kind != GW_VALUE_STRING) {
    Expected("a function's name, or a list [name, [key, value]...]", value);
  }
  const Op& callee = FindCallee(catalog, ToView(parts[0].as.string));
  CheckCallable(callee);
  out.set_name(callee.def.name());

  for (const gw_value& pair : parts.subspan(1)) {
    const std::span<const gw_value> items = Flatten(pair);
    if (items.size() != 2 || items[0].kind != GW_VALUE_STRING) {
      Expected("a list [key, value] after the function's name", pair);
    }
    const std::string_view key = ToView(items[0].as.string);
    const gw_value& setting = items[1];
    const int index = callee.FindAttr(key);
    if (index < 0 && !key.starts_with('_')) {
      Reject("'", out.name(), "' has no attribute '", absl::CHexEscape(key), "'");
    }
    const std::string type = index < 0 ? NaturalType(setting) : callee.def.attr(index).type();
    WithPrefix([&] { ConvertAttribute(catalog, type, setting, (*out.mutable_attr())[key]); }, "'",
               key, "': ");
  }
}

void ToScalar(Catalog& catalog, std::string_view type, const gw_value& value, AttrValue& out) {
  if (type == "type") return ToType(value, out);
  if (type == "float") return ToFloat(value, out);
  if (type == "shape") return ToShape(value, *out.mutable_shape());
  if (type == "tensor") return ToTensor(catalog.context(), value, *out.mutable_tensor());
  if (type == "func") return ToFunction(catalog, value, *out.mutable_func());
  if (type == "int") {
    if (value.kind != GW_VALUE_INT) Expected("an int", value);
    out.set_i(value.as.integer);
  } else if (type == "bool") {
    if (value.kind != GW_VALUE_BOOL) Expected("a bool", value);
    out.set_b(value.as.integer != 0);
  } else if (type == "string") {
    if (value.kind != GW_VALUE_STRING) Expected("a string", value);
    out.set_s(ToView(value.as.string));
  } else {
    Reject("attributes of type '", type, "' are not supported");
  }
}

void Append(AttrValue& item, AttrValue::ListValue& list) {
  if (item.has_s()) list.add_s(item.s());
  if (item.has_i()) list.add_i(item.i());
  if (item.has_f()) list.add_f(item.f());
  if (item.has_b()) list.add_b(item.b());
  if (item.has_type()) list.add_type(item.type());
  if (item.has_shape()) list.add_shape()->Swap(item.mutable_shape());
  if (item.has_tensor()) list.add_tensor()->Swap(item.mutable_tensor());
  if (item.has_func()) list.add_func()->Swap(item.mutable_func());
}

int Length(const AttrValue::ListValue& list) {
  return list.s_size() + list.i_size() + list.f_size() + list.b_size() + list.type_size() +
         list.shape_size() + list.tensor_size() + list.func_size();
}

}  // namespace

const char* KindName(const gw_value& value) {
  constexpr const char* kNames[] = {
      "none",     "a tensor", "a bool",   "an int", "a float", "a complex number",
      "a string", "a dtype",  "a device", "a list"};
  return value.kind < std::size(kNames) ? kNames[value.kind] : "a value of an unknown kind";
}

void ConvertAttribute(Catalog& catalog, std::string_view type, const gw_value& value,
                      AttrValue& out) {
  if (!absl::ConsumePrefix(&type, "list(")) return ToScalar(catalog, type, value, out);
  type.remove_suffix(1);
  if (value.kind != GW_VALUE_LIST) Expected(absl::StrCat("a list of ", type), value);
  AttrValue::ListValue& list = *out.mutable_list();
  for (size_t i = 0; i < value.as.list.size; ++i) {
    AttrValue item;
    WithPrefix([&] { ToScalar(catalog, type, Flatten(value)[i], item); }, "item ", i, ": ");
    Append(item, list);
  }
}

void CheckAttribute(const tensorflow::OpDef::AttrDef& def, const AttrValue& value) {
  if (def.has_minimum() && value.has_i() && value.i() < def.minimum()) {
    Reject("it is ", value.i(), ", but must be at least ", def.minimum());
  }
  if (def.has_minimum() && value.has_list() && Length(value.list()) < def.minimum()) {
    Reject("it has ", Length(value.list()), " items, but needs at least ", def.minimum());
  }
  if (def.has_allowed_values() && !Allows(def.allowed_values(), value)) {
    Reject("it is ", Summarise(value), ", but must be one of ", Summarise(def.allowed_values()));
  }
}

std::string Summarise(const AttrValue& value) {
  const auto quote = [](const std::string& text) {
    return absl::StrCat("\"", absl::CHexEscape(text), "\"");
  };
  if (value.has_type()) return TypeName(value.type());
  if (value.has_s()) return quote(value.s());
  if (value.has_i()) return absl::StrCat(value.i());
  std::vector<std::string> items;
  for (const int type : value.list().type()) items.emplace_back(TypeName(type));
  for (const std::string& text : value.list().s()) items.push_back(quote(text));
  return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
}

}  // namespace gangway::tf
