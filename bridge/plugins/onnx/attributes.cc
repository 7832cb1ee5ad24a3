// Arguments as the attributes of a node.
#include <algorithm>
#include <bit>

#include "binding.h"
#include "gangway/sdk/wire.h"
#include "values.h"

namespace gangway::onnx {
namespace {

using sdk::wire::Encode;

struct AttributeKind {
  char letter;
  std::string_view name;
  int type;   // in AttributeProto.AttributeType
  int field;  // of AttributeProto
  std::string_view wanted;
};

constexpr AttributeKind kAttributeKinds[] = {
    {'f', "FLOAT", 1, 2, "a number"},
    {'i', "INT", 2, 3, "an integer, or a dtype"},
    {'s', "STRING", 3, 4, "a string"},
    {'t', "TENSOR", 4, 5, "a tensor"},
    {'g', "GRAPH", 5, 6, "a serialized GraphProto"},
    {'F', "FLOATS", 6, 7, "a list of numbers"},
    {'I', "INTS", 7, 8, "a list of integers"},
    {'S', "STRINGS", 8, 9, "a list of strings"},
    {'T', "TENSORS", 9, 10, "a list of tensors"},
    {'G', "GRAPHS", 10, 11, "a list of serialized GraphProtos"},
    {'z', "SPARSE_TENSOR", 11, 22, "a serialized SparseTensorProto"},
    {'p', "TYPE_PROTO", 13, 14, "a serialized TypeProto"},
};

char NaturalKind(const gw_value& value) {
  if (value.kind == GW_VALUE_LIST) {
    char kind = 'i';
    for (const gw_value& item : ItemsOf(value)) kind = kind == 'i' ? NaturalKind(item) : kind;
    return static_cast<char>(std::toupper(kind));
  }
  if (value.kind == GW_VALUE_TENSOR) return 't';
  if (value.kind == GW_VALUE_STRING) return 's';
  return value.kind == GW_VALUE_FLOAT ? 'f' : 'i';
}

std::string EncodeTensor(const gw_handle& tensor) {
  enum : uint8_t { kDims = 1, kDataType = 2, kStringData = 6, kRawData = 9 };
  std::string message;
  for (const int64_t size : tensor.shape) message += Encode(kDims, size);
  message += Encode(kDataType, tensor.element->number);
  if (tensor.is_dense())
    return message + Encode(kRawData, {static_cast<const char*>(tensor.data), tensor.size_bytes()});
  for (const std::string& each : ReadStrings(tensor)) message += Encode(kStringData, each);
  return message;
}

// What was an attribute in an earlier opset comes as the tensor that a later one takes.
std::vector<gw_value> NumbersIn(const gw_handle& tensor) {
  std::vector<gw_value> numbers(tensor.size());
  for (size_t i = 0; i < numbers.size() && tensor.element != nullptr; ++i) {
    const std::string_view name = tensor.element->name;
    if (name == "int64")
      numbers[i] = {GW_VALUE_INT, {.integer = static_cast<int64_t*>(tensor.data)[i]}};
    if (name == "int32")
      numbers[i] = {GW_VALUE_INT, {.integer = static_cast<int32_t*>(tensor.data)[i]}};
    if (name == "float32")
      numbers[i] = {GW_VALUE_FLOAT, {.real = static_cast<float*>(tensor.data)[i]}};
    if (name == "float64")
      numbers[i] = {GW_VALUE_FLOAT, {.real = static_cast<double*>(tensor.data)[i]}};
  }
  return numbers;
}

// Nothing if it is of another kind.
std::optional<std::string> EncodeItem(char kind, int field, const gw_value& item) {
  const bool is_integer = item.kind == GW_VALUE_INT || item.kind == GW_VALUE_BOOL;
  const std::string_view text = item.kind == GW_VALUE_STRING
                                    ? std::string_view(item.as.string.data, item.as.string.size)
                                    : "";
  if (kind == 'f') {
    if (!is_integer && item.kind != GW_VALUE_FLOAT) return std::nullopt;
    const auto real =
        is_integer ? static_cast<float>(item.as.integer) : static_cast<float>(item.as.real);
    return Encode({static_cast<uint64_t>(field), sdk::wire::WireType::kFixed32,
                   std::bit_cast<uint32_t>(real)});
  }
  if (kind == 'i') {
    if (item.kind == GW_VALUE_DTYPE) return Encode(field, ElementTypeOf(item.as.dtype).number);
    const auto named = std::ranges::find(ElementTypes(), text, &ElementType::name);
    if (named != ElementTypes().end()) return Encode(field, named->number);
    return is_integer ? std::optional(Encode(field, item.as.integer)) : std::nullopt;
  }
  if (kind == 't' && item.kind == GW_VALUE_TENSOR && item.as.tensor.handle->element != nullptr)
    return Encode(field, EncodeTensor(*item.as.tensor.handle));
  if (item.kind != GW_VALUE_STRING || (kind != 's' && !sdk::wire::TryReadFields(text)))
    return std::nullopt;
  return Encode(field, text);
}

}  // namespace

std::string EncodeAttribute(std::string_view name, char kind, const gw_value& value) {
  enum : uint8_t { kName = 1, kType = 20 };
  const AttributeKind& row = *std::ranges::find(
      kAttributeKinds, kind != 0 ? kind : NaturalKind(value), &AttributeKind::letter);
  const auto item_kind = static_cast<char>(std::tolower(row.letter));
  const bool is_list = item_kind != row.letter;
  std::vector<gw_value> items = {value};
  if (value.kind == GW_VALUE_LIST && is_list) {
    items.assign(value.as.list.items, value.as.list.items + value.as.list.size);
  } else if (value.kind == GW_VALUE_TENSOR && (item_kind == 'i' || item_kind == 'f')) {
    items = NumbersIn(*value.as.tensor.handle);
  }
  std::string message = Encode(kName, name) + Encode(kType, row.type);
  bool fits = is_list || items.size() == 1;
  for (const gw_value& item : items) {
    const std::optional<std::string> encoded = EncodeItem(item_kind, row.field, item);
    fits &= encoded.has_value();
    message += encoded.value_or("");
  }
  if (!fits) Fail(GW_INVALID_ARGUMENT, "attribute '", name, "' needs ", row.wanted);
  return message;
}

char KindNamed(std::string_view name) {
  const AttributeKind* found = std::ranges::find(kAttributeKinds, name, &AttributeKind::name);
  return found != std::end(kAttributeKinds) ? found->letter : '\0';
}

}  // namespace gangway::onnx
