// What is known about each op and registered function before any call: its definition, its effects
// and its GPU kernels.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CATALOG_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CATALOG_H_

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "context.h"
#include "definitions.h"

namespace gangway::tf {

// An op or a function. For a function, the effects cover everything that it calls.
struct Op {
  OpDef def;
  bool is_function = false;
  // An attribute names a function, so the effects depend on the call.
  bool takes_functions = false;
  bool stateful = false;
  bool aborts = false;
  // Set if the op adds dimensions, and would abort on passing TensorFlow's limit.
  std::optional<int> max_input_rank;
  // The rank that each input must have, where a kernel would abort on another. Empty otherwise.
  std::vector<int> input_ranks;
  // For each input, whether its buffer may be written. Empty if none may be.
  std::vector<bool> written;
  // The best comes first. Read only if the context has a GPU.
  std::vector<KernelDef> gpu_kernels;
  // For a function, whether every node has a GPU kernel.
  bool body_runs_on_gpu = false;

  // The index of an attribute or an input, or -1.
  int FindAttr(std::string_view name) const;
  int FindInput(std::string_view name) const;
};

// Thread-safe. An Op lives as long as its catalog, which the context must outlive.
class Catalog {
 public:
  explicit Catalog(const Context& context);

  const Context& context() const { return context_; }

  // Finds an op or a function by its name in TensorFlow, or fails with GW_NOT_FOUND.
  const Op& Find(std::string_view name);
  // The same, but never a function.
  const Op& FindPrimitive(std::string_view name);

  // The names of the ops that pass CheckCallable. The C API cannot list functions.
  static std::vector<std::string> List();

 private:
  const Op* Cached(std::string_view name);
  const Op& Insert(Op&& op);

  const Context& context_;
  // Empty. The C API looks op definitions up through a graph.
  const std::unique_ptr<TF_Graph, Deleter<TF_DeleteGraph>> graph_;
  std::mutex mutex_;
  std::map<std::string, Op, std::less<>> ops_;
};

inline bool IsFunctionAttr(const OpDef::AttrDef& attr) {
  return attr.type == "func" || attr.type == "list(func)";
}

// Refuses an op that would abort, hang or mislead if it were run eagerly.
void CheckCallable(const Op& op);

// ---- In describe.cc ----

void DescribeOp(const OpDef& def, gw_schema_sink* sink);

// ---- In functions.cc ----

// Reads `name` and every function that it can reach, recursive ones included. Where it cannot tell,
// it assumes the effect.
Op AnalyseFunction(Catalog& catalog, const std::string& name);
// Appends the name of each function that an attribute refers to.
void CollectFunctions(const AttrValue& value, std::vector<std::string>& names);

// ---- In kernels.cc ----

// The kernels of `op` that a GPU can run, the best first.
std::vector<KernelDef> ReadGpuKernels(const std::string& op);
// The first whose constraints hold, or null. `attr` gives null for an unset attribute.
const KernelDef* MatchKernel(const Op& op,
                             absl::FunctionRef<const AttrValue*(const std::string& name)> attr);
// Whether `value`, or each of its items, is in the list `allowed`.
bool Allows(const AttrValue& allowed, const AttrValue& value);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CATALOG_H_
