// The parts of TensorFlow's messages that the plugin uses, under their names in the .proto files.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DEFINITIONS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DEFINITIONS_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "library.h"

namespace gangway::tf {

// One item, a list of them, or unset.
struct AttrValue {
  // Numbered as the fields of AttrValue.ListValue are.
  enum Kind : uint8_t { kString = 2, kInt, kFloat, kBool, kType, kShape, kTensor, kFunction };

  struct Item {
    bool operator==(const Item&) const = default;

    Kind kind;
    int64_t integer = 0;  // an int, a bool, a type, or the bits of a float
    std::string bytes;    // a string, or an encoded message
  };

  static AttrValue Decode(std::string_view message);
  std::string Encode() const;

  bool operator==(const AttrValue&) const = default;
  bool is_set() const { return is_list || !items.empty(); }
  // Whether it has items of that kind, and whether it is just one.
  bool Has(Kind kind) const { return !items.empty() && items.front().kind == kind; }
  bool Is(Kind kind) const { return !is_list && Has(kind); }

  std::vector<Item> items;
  bool is_list = false;
};

using AttrMap = std::map<std::string, AttrValue, std::less<>>;

// What an attribute that names a function holds.
struct NameAttrList {
  static NameAttrList Decode(std::string_view message);
  std::string Encode() const;

  std::string name;
  AttrMap attr;
};

struct OpDef {
  struct ArgDef {
    bool is_list() const { return !number_attr.empty() || !type_list_attr.empty(); }

    std::string name;
    TF_DataType type = TF_NO_TYPE;
    std::string type_attr;
    std::string number_attr;
    std::string type_list_attr;
    bool is_ref = false;
  };

  struct AttrDef {
    std::string name;
    std::string type;
    AttrValue default_value;
    bool has_minimum = false;
    int64_t minimum = 0;
    AttrValue allowed_values;
  };

  static OpDef Decode(std::string_view message);

  std::string name;
  std::vector<ArgDef> input_arg;
  std::vector<ArgDef> output_arg;
  std::vector<AttrDef> attr;
  bool is_stateful = false;
};

struct KernelDef {
  struct Constraint {
    std::string name;
    AttrValue allowed_values;
  };

  static KernelDef Decode(std::string_view message);

  std::string device_type;
  std::vector<Constraint> constraint;
  std::vector<std::string> host_memory_arg;
  std::string label;
  int priority = 0;
};

struct NodeDef {
  std::string name;
  std::string op;
  std::vector<std::string> input;
  std::string device;
  AttrMap attr;
};

struct FunctionDef {
  static FunctionDef Decode(std::string_view message);

  OpDef signature;
  std::vector<NodeDef> node_def;
};

// The items of an OpList or a KernelList, still encoded.
std::vector<std::string_view> ListItems(std::string_view message);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_DEFINITIONS_H_
