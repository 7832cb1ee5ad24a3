// Works out a registered function's effects from its body.
#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "catalog.h"

namespace gangway::tf {
namespace {

// The results of these never share a buffer with an input. Those of any other op might, if only
// after Grappler has simplified it.
constexpr auto kFresh = std::to_array<std::string_view>(
    {"DeepCopy", "Empty", "Fill", "OnesLike", "ZerosLike", "_ParallelConcatStart"});

// One function, with the values in it that are written or handed to other functions.
struct Body {
  FunctionDef def;
  std::vector<std::string> written;
  std::vector<std::string> passed_on;
};

// For each argument, whether one of `values` may alias it. Empty if none may.
std::vector<bool> AliasedArguments(const FunctionDef& def, std::vector<std::string> values) {
  if (values.empty()) return {};
  std::unordered_map<std::string_view, const NodeDef*> nodes;
  for (const NodeDef& node : def.node_def) nodes[node.name] = &node;

  std::set<std::string> reached;
  while (!values.empty()) {
    // A value is "argument" or "node:output:index". A control input, "^node", matches neither.
    const std::string source = values.back().substr(0, values.back().find(':'));
    values.pop_back();
    const auto node = nodes.find(source);
    if (reached.insert(source).second && node != nodes.end() &&
        std::ranges::count(kFresh, node->second->op) == 0) {
      values.insert(values.end(), node->second->input.begin(), node->second->input.end());
    }
  }

  std::vector<bool> aliased;
  aliased.reserve(def.signature.input_arg.size());
  for (const auto& argument : def.signature.input_arg) {
    aliased.push_back(reached.contains(argument.name));
  }
  if (std::find(aliased.begin(), aliased.end(), true) == aliased.end()) aliased.clear();
  return aliased;
}

bool RunsOnGpu(const NodeDef& node, const Op& op) {
  // TensorFlow makes a constant where it is needed, and a node with a device asks for its
  // transfers.
  if (node.op == "Const" || !node.device.empty()) return true;
  return MatchKernel(op, [&](const std::string& name) -> const AttrValue* {
           if (const auto set = node.attr.find(name); set != node.attr.end()) {
             return &set->second;
           }
           const int index = op.FindAttr(name);
           return index < 0 ? nullptr : &op.def.attr[index].default_value;
         }) != nullptr;
}

class Analysis {
 public:
  explicit Analysis(Catalog& catalog) : catalog_(catalog) {}

  Op Run(const std::string& name) {
    Body root = Read(name);

    // If any callee writes an argument, whatever the root passes to a function counts as written.
    bool callee_writes = false;
    std::set<std::string> seen;
    while (!callees_.empty()) {
      const std::string callee = std::move(callees_.back());
      callees_.pop_back();
      if (!seen.insert(callee).second) continue;
      if (IsFunction(callee)) {
        const Body body = Read(callee);
        callee_writes |= !AliasedArguments(body.def, body.written).empty();
      } else {
        callee_writes |= !Include(callee, name).written.empty();
      }
    }
    if (callee_writes) {
      root.written.insert(root.written.end(), root.passed_on.begin(), root.passed_on.end());
    }

    result_.written = AliasedArguments(root.def, root.written);
    result_.def = root.def.signature;
    return std::move(result_);
  }

 private:
  bool IsFunction(const std::string& name) const {
    return TFE_ContextHasFunction(catalog_.context().get(), name.c_str()) != 0;
  }

  // Adds the effects of a primitive op that `caller` uses.
  const Op& Include(const std::string& name, const std::string& caller) {
    try {
      const Op& op = catalog_.FindPrimitive(name);
      result_.stateful |= op.stateful;
      result_.aborts |= op.aborts;
      return op;
    } catch (const sdk::Error& failure) {
      if (failure.code() != GW_NOT_FOUND) throw;
      Fail(GW_FAILED_PRECONDITION, "function '", caller, "' needs '", name,
           "', which is not registered. Register it first");
    }
  }

  Body Read(const std::string& name) {
    const CallStatus status;
    const BufferPtr buffer(TF_NewBuffer());
    TFE_ContextGetFunctionDef(catalog_.context().get(), name.c_str(), buffer.get(), status);
    status.Check();
    Body body = {FunctionDef::Decode(ToView(*buffer))};
    result_.stateful |= body.def.signature.is_stateful;

    for (const NodeDef& node : body.def.node_def) {
      const size_t known_callees = callees_.size();
      for (const auto& [key, value] : node.attr) CollectFunctions(value, callees_);
      if (IsFunction(node.op)) {
        callees_.push_back(node.op);
      } else {
        const Op& op = Include(node.op, name);
        result_.body_runs_on_gpu &= RunsOnGpu(node, op);
        if (!op.written.empty() && !node.input.empty()) body.written.push_back(node.input[0]);
      }
      if (callees_.size() != known_callees) {
        body.passed_on.insert(body.passed_on.end(), node.input.begin(), node.input.end());
      }
    }
    return body;
  }

  Catalog& catalog_;
  Op result_ = {.is_function = true, .body_runs_on_gpu = true};
  std::vector<std::string> callees_;  // still to be read
};

}  // namespace

Op AnalyseFunction(Catalog& catalog, const std::string& name) {
  return Analysis(catalog).Run(name);
}

void CollectFunctions(const AttrValue& value, std::vector<std::string>& names) {
  if (!value.Has(AttrValue::kFunction)) return;
  for (const AttrValue::Item& item : value.items) {
    const NameAttrList function = NameAttrList::Decode(item.bytes);
    // An optional function attribute defaults to an empty name.
    if (!function.name.empty()) names.push_back(function.name);
    for (const auto& [key, nested] : function.attr) CollectFunctions(nested, names);
  }
}

}  // namespace gangway::tf
