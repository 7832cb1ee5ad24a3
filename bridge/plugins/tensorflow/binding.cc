#include "binding.h"

#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "attributes.h"
#include "dtypes.h"
#include "tensors.h"

namespace gangway::tf {
namespace {

template <typename Definitions>
std::string ListNames(const Definitions& definitions) {
  return absl::StrJoin(definitions, ", ",
                       [](std::string* out, const auto& def) { out->append(def.name); });
}

// The argument for an attribute, or null. None means the default, except for a shape.
const gw_value* Given(const Op& op, const gw_call& call, const Arguments& arguments, int attr) {
  if (arguments.attrs[attr] == Arguments::kAbsent) return nullptr;
  const gw_value& value = call.args[arguments.attrs[attr]];
  return value.kind == GW_VALUE_NONE && op.def.attr[attr].type != "shape" ? nullptr : &value;
}

AttrValue Convert(Catalog& catalog, const OpDef::AttrDef& def, const gw_value& value) {
  return WithPrefix([&] { return ConvertAttribute(catalog, def.type, value); }, "attribute '",
                    def.name, "': ");
}

class Resolver {
 public:
  Resolver(const Op& op, std::vector<AttrValue> given)
      : op_(op), values_(std::move(given)), sources_(op.def.attr.size()) {}

  void Infer(const OpDef::ArgDef& input, const gw_value& value) {
    if (input.is_list() != (value.kind == GW_VALUE_LIST)) {
      Reject("input '", input.name, "' must be ",
             input.is_list() ? "a list of tensors" : "a tensor", ", but is ", KindName(value));
    }
    if (!input.number_attr.empty()) {
      const AttrValue::Item length = {AttrValue::kInt, static_cast<int64_t>(value.as.list.size)};
      Unify(input.number_attr, {{length}}, input);
    }
    AttrValue types = {.is_list = !input.type_list_attr.empty()};
    for (const gw_value& item : Flatten(value)) {
      if (item.kind != GW_VALUE_TENSOR) {
        Reject("input '", input.name, "' needs a tensor, but got ", KindName(item));
      }
      const TF_DataType type = TypeOf(item);
      if (type == TF_NO_TYPE) {
        Reject("input '", input.name, "' has a dtype that TensorFlow lacks");
      }
      if (types.is_list) {
        types.items.push_back({AttrValue::kType, type});
      } else if (!input.type_attr.empty()) {
        Unify(input.type_attr, {{{AttrValue::kType, type}}}, input);
      } else if (type != input.type) {
        Reject("input '", input.name, "' is ", TypeName(type), ", but must be ",
               TypeName(input.type), ". Convert it with tf.Cast");
      }
    }
    if (types.is_list) Unify(input.type_list_attr, types, input);
  }

  std::vector<AttrValue> Finish() && {
    for (int attr = 0; attr < std::ssize(op_.def.attr); ++attr) {
      const OpDef::AttrDef& def = op_.def.attr[attr];
      const auto check = [&] { CheckAttribute(def, values_[attr]); };
      if (!values_[attr].is_set()) {
        if (!def.default_value.is_set()) {
          Reject("attribute '", def.name, "' (", def.type, ") is missing, and has no default");
        }
        values_[attr] = def.default_value;
      } else if (sources_[attr] == nullptr) {
        WithPrefix(check, "attribute '", def.name, "': ");
      } else {
        WithPrefix(check, "attribute '", def.name, "', inferred from input '", sources_[attr]->name,
                   "': ");
      }
    }
    return std::move(values_);
  }

 private:
  // Sets an attribute from `input`, or checks that it agrees with the value that it has.
  void Unify(const std::string& name, const AttrValue& value, const OpDef::ArgDef& input) {
    const int attr = op_.FindAttr(name);
    if (attr < 0) Reject("input '", input.name, "' uses an undeclared '", name, "'");
    AttrValue& known = values_[attr];
    if (!known.is_set()) {
      known = value;
      sources_[attr] = &input;
      return;
    }
    if (known == value) return;
    const std::string source = sources_[attr] == nullptr
                                   ? std::string("the call")
                                   : Cat("input '", sources_[attr]->name, "'");
    Reject("input '", input.name, "' has ", name, " = ", Summarise(value), ", but ", source,
           " has ", name, " = ", Summarise(known), ". They must agree");
  }

  const Op& op_;
  std::vector<AttrValue> values_;
  absl::InlinedVector<const OpDef::ArgDef*, 8> sources_;  // null unless inferred
};

}  // namespace

Arguments MatchArguments(const Op& op, const gw_call& call) {
  Arguments arguments;
  arguments.inputs.resize(op.def.input_arg.size(), Arguments::kAbsent);
  arguments.attrs.resize(op.def.attr.size(), Arguments::kAbsent);
  for (size_t i = 0; i < call.num_args; ++i) {
    const char* name = call.names == nullptr ? nullptr : call.names[i];
    int* slot = nullptr;
    if (name == nullptr) {
      if (i >= arguments.inputs.size()) {
        Reject("too many positional arguments: it takes ", arguments.inputs.size(), " inputs (",
               ListNames(op.def.input_arg), "). Pass attributes by name");
      }
      slot = &arguments.inputs[i];
      name = op.def.input_arg[i].name.c_str();
    } else if (const int input = op.FindInput(name); input >= 0) {
      slot = &arguments.inputs[input];
    } else if (const int attr = op.FindAttr(name); attr >= 0) {
      slot = &arguments.attrs[attr];
    } else {
      Reject("unknown argument '", name, "'. The inputs are (", ListNames(op.def.input_arg),
             ") and the attributes are (", ListNames(op.def.attr), ")");
    }
    if (*slot != Arguments::kAbsent) Reject("argument '", name, "' is given twice");
    *slot = static_cast<int>(i);
  }
  for (int input = 0; input < std::ssize(op.def.input_arg); ++input) {
    if (arguments.inputs[input] == Arguments::kAbsent) {
      Reject("input '", op.def.input_arg[input].name, "' is missing: it takes ",
             arguments.inputs.size(), " inputs (", ListNames(op.def.input_arg), ")");
    }
  }
  return arguments;
}

std::vector<AttrValue> ResolveAttributes(Catalog& catalog, const Op& op, const gw_call& call,
                                         const Arguments& arguments, TensorAttrs tensor_attrs) {
  std::vector<AttrValue> given(op.def.attr.size());
  for (int attr = 0; attr < std::ssize(op.def.attr); ++attr) {
    const gw_value* value = Given(op, call, arguments, attr);
    if (value == nullptr) continue;
    const OpDef::AttrDef& def = op.def.attr[attr];
    const bool skipped =
        tensor_attrs == TensorAttrs::kSkip && (def.type == "tensor" || def.type == "list(tensor)");
    given[attr] = skipped ? AttrValue{{{AttrValue::kTensor}}} : Convert(catalog, def, *value);
  }
  Resolver resolver(op, std::move(given));
  for (int input = 0; input < std::ssize(op.def.input_arg); ++input) {
    resolver.Infer(op.def.input_arg[input], call.args[arguments.inputs[input]]);
  }
  return std::move(resolver).Finish();
}

std::vector<const Op*> FindCallees(Catalog& catalog, const Op& op, const gw_call& call,
                                   const Arguments& arguments) {
  std::vector<const Op*> callees;
  if (!op.takes_functions) return callees;
  std::vector<std::string> names;
  for (int attr = 0; attr < std::ssize(op.def.attr); ++attr) {
    const OpDef::AttrDef& def = op.def.attr[attr];
    const gw_value* given = Given(op, call, arguments, attr);
    if (given == nullptr || !IsFunctionAttr(def)) continue;
    CollectFunctions(Convert(catalog, def, *given), names);
  }
  callees.reserve(names.size());
  for (const std::string& name : names) callees.push_back(&catalog.Find(name));
  return callees;
}

const Device* ResourceDevice(const Context& context, const gw_call& call) {
  const Device* found = nullptr;
  for (const gw_value& argument : std::span(call.args, call.num_args)) {
    for (const gw_value& item : Flatten(argument)) {
      if (item.kind != GW_VALUE_TENSOR || TypeOf(item) != TF_RESOURCE) continue;
      const Device& device = context.HolderOf(FromAbi(item.as.tensor.handle));
      if (device.is_gpu()) return &device;
      if (found == nullptr) found = &device;
    }
  }
  return found;
}

}  // namespace gangway::tf
