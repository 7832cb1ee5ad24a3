// The field numbers are those of tensorflow/core/framework/*.proto.
#include "definitions.h"

#include "gangway/sdk/wire.h"

namespace gangway::tf {

using sdk::wire::Encode;
using sdk::wire::Field;
using sdk::wire::ReadFields;
using sdk::wire::Unpack;
using sdk::wire::WireType;

namespace {

// AttrValue numbers its other fields as its list does.
constexpr uint64_t kListField = 1;
constexpr uint64_t kFunctionField = 10;

WireType WireTypeOf(AttrValue::Kind kind) {
  if (kind == AttrValue::kFloat) return WireType::kFixed32;
  const bool is_number =
      kind == AttrValue::kInt || kind == AttrValue::kBool || kind == AttrValue::kType;
  return is_number ? WireType::kVarint : WireType::kBytes;
}

void AddItems(uint64_t number, const Field& field, AttrValue& value) {
  if (number < AttrValue::kString || number > AttrValue::kFunction) return;
  const auto kind = static_cast<AttrValue::Kind>(number);
  for (const Field& item : Unpack(field, WireTypeOf(kind))) {
    value.items.push_back({kind, static_cast<int64_t>(item.integer)});
    if (item.type == WireType::kBytes) value.items.back().bytes = item.bytes;
  }
}

// A map's entry and a kernel's constraint are both a name and a value.
KernelDef::Constraint DecodeEntry(std::string_view message) {
  KernelDef::Constraint entry;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) entry.name = field.bytes;
    if (field.number == 2) entry.allowed_values = AttrValue::Decode(field.bytes);
  }
  return entry;
}

void AddEntry(std::string_view message, AttrMap& map) {
  auto [key, value] = DecodeEntry(message);
  map[std::move(key)] = std::move(value);
}

OpDef::ArgDef DecodeArg(std::string_view message) {
  OpDef::ArgDef arg;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) arg.name = field.bytes;
    if (field.number == 3) arg.type = static_cast<TF_DataType>(field.integer);
    if (field.number == 4) arg.type_attr = field.bytes;
    if (field.number == 5) arg.number_attr = field.bytes;
    if (field.number == 6) arg.type_list_attr = field.bytes;
    if (field.number == 16) arg.is_ref = field.integer != 0;
  }
  return arg;
}

OpDef::AttrDef DecodeAttr(std::string_view message) {
  OpDef::AttrDef attr;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) attr.name = field.bytes;
    if (field.number == 2) attr.type = field.bytes;
    if (field.number == 3) attr.default_value = AttrValue::Decode(field.bytes);
    if (field.number == 5) attr.has_minimum = field.integer != 0;
    if (field.number == 6) attr.minimum = static_cast<int64_t>(field.integer);
    if (field.number == 7) attr.allowed_values = AttrValue::Decode(field.bytes);
  }
  return attr;
}

NodeDef DecodeNode(std::string_view message) {
  NodeDef node;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) node.name = field.bytes;
    if (field.number == 2) node.op = field.bytes;
    if (field.number == 3) node.input.emplace_back(field.bytes);
    if (field.number == 4) node.device = field.bytes;
    if (field.number == 5) AddEntry(field.bytes, node.attr);
  }
  return node;
}

}  // namespace

AttrValue AttrValue::Decode(std::string_view message) {
  AttrValue value;
  for (const Field& field : ReadFields(message)) {
    if (field.number == kListField) {
      value.is_list = true;
      for (const Field& item : ReadFields(field.bytes)) AddItems(item.number, item, value);
    } else if (field.number != kFunction) {  // Here that number is a placeholder's.
      AddItems(field.number == kFunctionField ? uint64_t{kFunction} : field.number, field, value);
    }
  }
  return value;
}

std::string AttrValue::Encode() const {
  std::string out;
  for (const Item& item : items) {
    out += tf::Encode({Is(kFunction) ? kFunctionField : uint64_t{item.kind}, WireTypeOf(item.kind),
                       static_cast<uint64_t>(item.integer), item.bytes});
  }
  return is_list ? tf::Encode(kListField, out) : out;
}

NameAttrList NameAttrList::Decode(std::string_view message) {
  NameAttrList function;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) function.name = field.bytes;
    if (field.number == 2) AddEntry(field.bytes, function.attr);
  }
  return function;
}

std::string NameAttrList::Encode() const {
  std::string out = tf::Encode(1, name);
  for (const auto& [key, value] : attr)
    out += tf::Encode(2, tf::Encode(1, key) + tf::Encode(2, value.Encode()));
  return out;
}

OpDef OpDef::Decode(std::string_view message) {
  OpDef def;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) def.name = field.bytes;
    if (field.number == 2) def.input_arg.push_back(DecodeArg(field.bytes));
    if (field.number == 3) def.output_arg.push_back(DecodeArg(field.bytes));
    if (field.number == 4) def.attr.push_back(DecodeAttr(field.bytes));
    if (field.number == 17) def.is_stateful = field.integer != 0;
  }
  return def;
}

KernelDef KernelDef::Decode(std::string_view message) {
  KernelDef def;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 2) def.device_type = field.bytes;
    if (field.number == 3) def.constraint.push_back(DecodeEntry(field.bytes));
    if (field.number == 4) def.host_memory_arg.emplace_back(field.bytes);
    if (field.number == 5) def.label = field.bytes;
    if (field.number == 6) def.priority = static_cast<int>(field.integer);
  }
  return def;
}

FunctionDef FunctionDef::Decode(std::string_view message) {
  FunctionDef def;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) def.signature = OpDef::Decode(field.bytes);
    if (field.number == 3) def.node_def.push_back(DecodeNode(field.bytes));
  }
  return def;
}

std::vector<std::string_view> ListItems(std::string_view message) {
  std::vector<std::string_view> items;
  for (const Field& field : ReadFields(message)) {
    if (field.number == 1) items.push_back(field.bytes);
  }
  return items;
}

}  // namespace gangway::tf
