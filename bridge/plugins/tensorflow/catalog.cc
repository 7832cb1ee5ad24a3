#include "catalog.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tensors.h"

namespace gangway::tf {
namespace {

// These write their first input's buffer, and their definitions do not say so.
constexpr auto kWriters = std::to_array<std::string_view>(
    {"InplaceAdd", "InplaceSub", "InplaceUpdate", "_ParallelConcatUpdate"});

// These depend on files, and their definitions do not say that they are stateful.
constexpr auto kReadFiles = std::to_array<std::string_view>(
    {"GenerateVocabRemapping", "ImmutableConst", "MatchingFiles", "ReadFile"});

// Switch leaves an output unset, and Recv waits for ever for a peer.
constexpr auto kGraphOnly = std::to_array<std::string_view>(
    {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Recv", "Send", "Switch"});

// A result of these has one dimension more than an input, or those of two inputs together.
constexpr auto kAddOneDimension =
    std::to_array<std::string_view>({"Bitcast", "DecodeRaw", "ExpandDims", "MatrixDiag",
                                     "MatrixDiagV2", "MatrixDiagV3", "OneHot", "Pack"});
constexpr auto kJoinDimensions =
    std::to_array<std::string_view>({"Diag", "Gather", "GatherNd", "GatherV2"});

constexpr std::string_view kAbort = "Abort";

// Why a primitive op cannot be called, or null if it can.
const char* Refusal(const OpDef& def) {
  if (def.name == kAbort) return "it ends the process. Use tf.Assert to fail with an error";
  if (def.name.starts_with('_')) {
    return "it is internal to TensorFlow's graph rewrites. Use the public ops that it stands for";
  }
  if (std::ranges::count(kGraphOnly, def.name) != 0) {
    return "it only has a meaning inside a graph. Use tf.If, tf.While or a function";
  }
  if (std::ranges::any_of(def.input_arg, &OpDef::ArgDef::is_ref) ||
      std::ranges::any_of(def.output_arg, &OpDef::ArgDef::is_ref)) {
    return "it uses reference tensors, which eager TensorFlow lacks. Use the op's resource form "
           "(tf.AssignVariableOp for tf.Assign, say)";
  }
  return nullptr;
}

template <typename Definitions>
int IndexOf(const Definitions& definitions, std::string_view name) {
  for (int i = 0; i < std::ssize(definitions); ++i) {
    if (definitions[i].name == name) return i;
  }
  return -1;
}

// The oneDNN convolutions index their inputs' shapes before they check them.
std::vector<int> RequiredRanks(std::string_view name) {
  for (const auto& [family, rank] : {std::pair<std::string_view, int>{"Conv2D", 4},
                                     {"DepthwiseConv2dNative", 4},
                                     {"Conv3D", 5}}) {
    if (!name.starts_with(family)) continue;
    const std::string_view kind = name.substr(family.size());
    const std::string_view version = rank == 5 ? "V2" : "";
    if (kind.empty()) return {rank, rank};
    if (kind == Cat("BackpropInput", version)) return {1, rank, rank};
    if (kind == Cat("BackpropFilter", version)) return {rank, 1, rank};
  }
  return {};
}

}  // namespace

int Op::FindAttr(std::string_view name) const { return IndexOf(def.attr, name); }
int Op::FindInput(std::string_view name) const { return IndexOf(def.input_arg, name); }

Catalog::Catalog(const Context& context) : context_(context), graph_(TF_NewGraph()) {}

const Op* Catalog::Cached(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = ops_.find(name);
  return found == ops_.end() ? nullptr : &found->second;
}

const Op& Catalog::Insert(Op&& op) {
  std::string name = op.def.name;
  const std::scoped_lock lock(mutex_);
  return ops_.try_emplace(std::move(name), std::move(op)).first->second;
}

const Op& Catalog::Find(std::string_view name) {
  if (const Op* op = Cached(name)) return *op;
  if (name.find('\0') != std::string_view::npos) Reject("a name cannot hold a NUL byte");
  const std::string terminated(name);
  if (TFE_ContextHasFunction(context_.get(), terminated.c_str()) == 0) return FindPrimitive(name);
  return Insert(AnalyseFunction(*this, terminated));
}

const Op& Catalog::FindPrimitive(std::string_view name) {
  if (const Op* op = Cached(name); op != nullptr && !op->is_function) return *op;
  const CallStatus status;
  const BufferPtr buffer(TF_NewBuffer());
  TF_GraphGetOpDef(graph_.get(), std::string(name).c_str(), buffer.get(), status);
  if (!status.ok()) {
    Fail(GW_NOT_FOUND, "TensorFlow has no op or registered function named '", name, "'");
  }

  Op op = {OpDef::Decode(ToView(*buffer))};
  op.takes_functions = std::ranges::any_of(op.def.attr, IsFunctionAttr);
  op.stateful = op.def.is_stateful || std::ranges::count(kReadFiles, op.def.name) != 0;
  op.aborts = name == kAbort;
  if (std::ranges::count(kAddOneDimension, name) != 0) op.max_input_rank = kMaxRank - 1;
  if (std::ranges::count(kJoinDimensions, name) != 0) op.max_input_rank = kMaxRank / 2;
  op.input_ranks = RequiredRanks(name);
  if (std::ranges::count(kWriters, name) != 0) {
    op.written.resize(op.def.input_arg.size());
    op.written[0] = true;
  }
  if (context_.has_gpus()) op.gpu_kernels = ReadGpuKernels(op.def.name);
  return Insert(std::move(op));
}

std::vector<std::string> Catalog::List() {
  std::vector<std::string> names;
  const BufferPtr list(TF_GetAllOpList());
  for (const std::string_view encoded : ListItems(ToView(*list))) {
    const OpDef def = OpDef::Decode(encoded);
    if (Refusal(def) == nullptr) names.push_back(def.name);
  }
  return names;
}

void CheckCallable(const Op& op) {
  const char* refusal = nullptr;
  if (!op.is_function) {
    refusal = Refusal(op.def);
  } else if (op.aborts) {
    refusal = "it contains tf.Abort, which ends the process. Use tf.Assert instead";
  }
  if (refusal != nullptr)
    Fail(GW_FAILED_PRECONDITION, "tf.", op.def.name, " cannot be called: ", refusal);
}

}  // namespace gangway::tf
