#include "guards.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args_ops.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args_ops.h>
#include <ATen/ops/result_type_ops.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "error.h"
#include "tensor_facts.h"
#include "types.h"

namespace gangway::pytorch {
namespace {

// A call's arguments, by name.
class Call {
 public:
  Call(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& arguments)
      : schema_(schema), arguments_(arguments) {}

  const c10::FunctionSchema& schema() const { return schema_; }

  // None if this overload has no such parameter, or it is an undefined tensor.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    if (!index) return {};
    const c10::IValue& value = arguments_[*index];
    return value.isTensor() && !value.toTensor().defined() ? c10::IValue() : value;
  }

  template <typename... Parts>
  void Require(bool condition, std::string_view name, const Parts&... requirement) const {
    if (condition) return;
    const c10::IValue value = (*this)[name];
    const std::string given = value.isTensor() ? " (" + Describe(value.toTensor()) + ")" : "";
    Fail(GW_INVALID_ARGUMENT, "argument '", name, "'", given, " must ", requirement...);
  }

  // For each of `names` that is a tensor. The op resizes an out= argument by itself.
  void RequireElements(std::initializer_list<std::string_view> names, int64_t count) const {
    for (std::string_view name : names) {
      const std::optional<int> index = schema_.argumentIndexWithName(name);
      if (!index || schema_.arguments()[*index].is_out()) continue;
      const c10::IValue value = (*this)[name];
      Require(!value.isTensor() || value.toTensor().numel() == count, name, "have ", count,
              " elements, one for each channel");
    }
  }

 private:
  const c10::FunctionSchema& schema_;
  const std::vector<c10::IValue>& arguments_;
};

template <void (*Check)(const Call&)>
constexpr Guard kBefore = {
    .before = [](const c10::FunctionSchema& schema, const std::vector<c10::IValue>& arguments) {
      Check(Call(schema, arguments));
    }};

void CheckBatchNorm(const Call& call) {
  const at::Tensor input = call["input"].toTensor();
  call.Require(input.dim() >= 2, "input", "have a batch and a channel dimension");
  call.RequireElements(
      {"weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd"}, input.size(1));
  const bool has_statistics = call["running_mean"].isTensor();
  call.Require(call["running_var"].isTensor() == has_statistics, "running_var",
               "be given together with 'running_mean'");
  const c10::IValue mode = call["training"].isBool() ? call["training"] : call["train"];
  const bool training =
      mode.isBool() ? mode.toBool() : !call.schema().name().ends_with("no_update");
  call.Require(training || has_statistics, "running_mean", "be given when not training");
}

void CheckEmbeddingBag(const Call& call) {
  const at::Tensor offsets = call["offsets"].toTensor();
  call.Require(offsets.dim() == 1, "offsets", "have one dimension");
  call.Require(offsets.numel() > 0 || call["indices"].toTensor().numel() == 0, "offsets",
               "not be empty when there are indices");
}

void CheckObserver(const Call& call) {
  const bool per_row = call["per_row_fake_quant"].toBool();
  // Per row, an empty running minimum asks the op to size all four.
  if (per_row && call["running_min"].toTensor().numel() == 0) return;
  const int64_t channels = per_row ? call["self"].toTensor().size(call["ch_axis"].toInt()) : 1;
  call.RequireElements({"running_min", "running_max", "scale", "zero_point"}, channels);
}

void RequireGates(const Call& call, int64_t gates, const at::Tensor& hidden) {
  const int64_t rows = gates * hidden.size(-1);
  for (std::string_view name : {"w_ih", "w_hh"}) {
    call.Require(call[name].toTensor().size(0) == rows, name, "have ", rows, " rows, ", gates,
                 " times the hidden size");
  }
}

void CheckGruCell(const Call& call) { RequireGates(call, 3, call["hx"].toTensor()); }

void CheckLstmState(const Call& call) {
  call.Require(call["hx"].toListRef().size() == 2, "hx", "be a list of two tensors");
}

void CheckLstmCell(const Call& call) {
  CheckLstmState(call);
  RequireGates(call, 4, call["hx"].toListRef()[1].toTensor());
}

// Reading a GPU's values would take a wait.
bool IsReadable(const c10::IValue& value) {
  return value.isTensor() && OpaqueKind(value.toTensor()) == nullptr && value.toTensor().is_cpu();
}

// The numbers of a list or of a readable tensor, in row-major order. Otherwise none.
std::vector<int64_t> IntegersOf(const c10::IValue& value) {
  if (value.isIntList()) return value.toIntVector();
  if (!IsReadable(value)) return {};
  const at::Tensor integers = value.toTensor().to(c10::kLong).resolve_neg().contiguous();
  // Clang and GCC mangle const_data_ptr<T> differently, so one could not link the other's PyTorch.
  const auto* first = static_cast<const int64_t*>(integers.const_data_ptr());
  return {first, first + integers.numel()};
}

void RequireRange(const Call& call, std::string_view name, int64_t lowest, int64_t highest) {
  if (!IsReadable(call[name])) return;
  const at::Tensor values = call[name].toTensor();
  if (values.numel() == 0) return;
  call.Require(values.min().item<int64_t>() >= lowest && values.max().item<int64_t>() <= highest,
               name, "have values between ", lowest, " and ", highest);
}

// What follows a target's length in its row is padding, and may be anything.
void CheckCtcLoss(const Call& call) {
  const int64_t classes = call["log_probs"].toTensor().size(-1);
  const at::Tensor targets = call["targets"].toTensor();
  const std::vector<int64_t> labels = IntegersOf(targets);
  const int64_t count = std::ssize(labels);
  int64_t start = 0;
  for (const int64_t length : IntegersOf(call["target_lengths"])) {
    const int64_t end = start + std::clamp<int64_t>(length, 0, count - start);
    const bool known = std::all_of(labels.begin() + start, labels.begin() + end,
                                   [&](int64_t label) { return label >= 0 && label < classes; });
    call.Require(known, "targets", "have labels between 0 and ", classes - 1);
    start = targets.dim() == 2 ? std::min(start + targets.size(1), count) : end;
  }
}

void CheckLuUnpack(const Call& call) {
  const at::Tensor data = call["LU_data"].toTensor();
  if (data.dim() < 2 || !call["unpack_pivots"].toBool()) return;
  std::vector<int64_t> shape(data.sizes().begin(), data.sizes().end() - 1);
  shape.back() = std::min(data.size(-2), data.size(-1));
  call.Require(call["LU_pivots"].toTensor().sizes() == shape, "LU_pivots", "have the shape ",
               c10::IntArrayRef(shape));
}

// LAPACK counts from 1, and marks a 2 by 2 block with two negative pivots.
void CheckLdlSolve(const Call& call) {
  const int64_t rows = call["LD"].toTensor().size(-1);
  RequireRange(call, "pivots", -rows, rows);
  int64_t row = 0;
  bool in_block = false;
  for (const int64_t pivot : IntegersOf(call["pivots"])) {
    const bool unpaired = in_block && pivot > 0;
    in_block = pivot < 0 && !in_block;
    if (++row == rows) row = 0;
    call.Require(pivot != 0 && !unpaired && (!in_block || row != 0), "pivots",
                 "be as aten::linalg_ldl_factor gives them");
  }
}

void CheckSegments(const Call& call) {
  RequireRange(call, "offsets", 0, call["data"].toTensor().size(call["axis"].toInt()));
}

// An index of -1 stands for an empty window.
void CheckPoolIndices(const Call& call) {
  const at::Tensor input = call["self"].toTensor();
  RequireRange(call, "indices", -1, input.size(-2) * input.size(-1) - 1);
}

void CheckEmbeddingBackward(const Call& call) {
  RequireRange(call, "indices", 0, call["num_weights"].toInt() - 1);
}

void CheckRowIndices(const Call& call) { RequireRange(call, "self", 0, call["size"].toInt() - 1); }

void CheckWeightNorm(const Call& call) {
  call.RequireElements({"g"}, call["v"].toTensor().size(call["dim"].toInt()));
}

void CheckAlignTensors(const Call& call) {
  call.Require(!call["tensors"].toListRef().empty(), "tensors", "not be empty");
}

// These kernels index an int[N] without looking at its length.
void CheckListLengths(const Call& call) {
  for (const c10::Argument& parameter : call.schema().arguments()) {
    if (!parameter.N()) continue;
    const c10::IValue value = call[parameter.name()];
    call.Require(!value.isList() || std::cmp_equal(value.toListRef().size(), *parameter.N()),
                 parameter.name(), "be one number or a list of ", *parameter.N());
  }
}

// Truncating division of the lowest int32 or int64 by -1 traps on the host.
void CheckDivision(const Call& call) {
  const c10::IValue mode = call["rounding_mode"];
  if (!mode.isString() || mode.toStringView() != "trunc") return;
  const at::Tensor self = call["self"].toTensor();
  const c10::IValue divisor = call["other"];
  const at::Tensor other =
      divisor.isTensor() ? divisor.toTensor() : WrappedNumber(divisor.toScalar());
  for (const at::Tensor* operand : {&self, &other}) {
    if (OpaqueKind(*operand) != nullptr || !operand->is_cpu()) return;
  }
  const c10::ScalarType dtype = at::_ops::result_type_Tensor::call(self, other);
  if (dtype != c10::kInt && dtype != c10::kLong) return;
  const at::Tensor by_minus_one = other.to(dtype).eq(-1);
  if (!by_minus_one.any().item<bool>()) return;
  const int64_t lowest = dtype == c10::kInt ? std::numeric_limits<int32_t>::min()
                                            : std::numeric_limits<int64_t>::min();
  call.Require(!self.to(dtype).eq(lowest).logical_and(by_minus_one).any().item<bool>(), "self",
               "not divide ", lowest, " by -1, which overflows");
}

// It takes a storage's memory over, which neither wrapped nor pinned memory allows.
void RefuseLazyClone(const Call& /*call*/) {
  Fail(GW_UNIMPLEMENTED, "a lazy clone cannot share memory with the bridge. Use aten::clone.");
}

void CheckAlignTo(const Call& call) {
  const c10::IValue index = call["ellipsis_idx"];
  if (!index.isInt()) return;
  const size_t names = call["order"].toListRef().size();
  call.Require(names > 0, "order", "not be empty");
  call.Require(index.toInt() >= 0 && std::cmp_less_equal(index.toInt(), names), "ellipsis_idx",
               "be between 0 and ", names);
}

void CheckBounds(const at::Tensor& result) {
  if (OpaqueKind(result) != nullptr || FitsStorage(result)) return;
  Fail(GW_INVALID_ARGUMENT, "its result, ", Describe(result), " with strides ", result.strides(),
       ", would lie outside its storage of ", result.storage().nbytes(), " bytes");
}

// Sparse kernels trust their indices, and by default the constructors do not check them.
void CheckSparse(const at::Tensor& result) {
  if (!result.is_cpu()) return;
  if (result.is_sparse()) {
    at::_ops::_validate_sparse_coo_tensor_args::call(result._indices(), result._values(),
                                                     result.sizes(), result.is_coalesced(), false);
    return;
  }
  const bool by_row = result.layout() == c10::kSparseCsr || result.layout() == c10::kSparseBsr;
  at::_ops::_validate_sparse_compressed_tensor_args::call(
      by_row ? result.crow_indices() : result.ccol_indices(),
      by_row ? result.col_indices() : result.row_indices(), result.values(), result.sizes(),
      result.layout(), false);
}

struct Entry {
  std::string_view op;  // A final '*' stands for any ending.
  Guard guard;
};

constexpr Entry kGuards[] = {
    {"native_batch_norm*", kBefore<CheckBatchNorm>},
    {"_native_batch_norm_legit*", kBefore<CheckBatchNorm>},
    {"_batch_norm_with_update*", kBefore<CheckBatchNorm>},
    {"_batch_norm_no_update", kBefore<CheckBatchNorm>},
    {"batch_norm_update_stats", kBefore<CheckBatchNorm>},
    {"embedding_bag", kBefore<CheckEmbeddingBag>},
    {"_embedding_bag", kBefore<CheckEmbeddingBag>},
    {"_embedding_bag_forward_only", kBefore<CheckEmbeddingBag>},
    {"fused_moving_avg_obs_fake_quant", kBefore<CheckObserver>},
    {"_fused_moving_avg_obs_fq_helper*", kBefore<CheckObserver>},
    {"gru_cell", kBefore<CheckGruCell>},
    {"lstm_cell", kBefore<CheckLstmCell>},
    {"quantized_lstm_cell", kBefore<CheckLstmState>},
    {"ctc_loss", kBefore<CheckCtcLoss>},
    {"_ctc_loss*", kBefore<CheckCtcLoss>},
    {"lu_unpack", kBefore<CheckLuUnpack>},
    {"linalg_ldl_solve", kBefore<CheckLdlSolve>},
    {"segment_reduce", kBefore<CheckSegments>},
    {"_segment_reduce_backward", kBefore<CheckSegments>},
    {"max_pool2d_with_indices_backward", kBefore<CheckPoolIndices>},
    {"embedding_dense_backward", kBefore<CheckEmbeddingBackward>},
    {"_convert_indices_from_coo_to_csr", kBefore<CheckRowIndices>},
    {"_weight_norm_interface", kBefore<CheckWeightNorm>},
    {"align_tensors", kBefore<CheckAlignTensors>},
    {"align_to", kBefore<CheckAlignTo>},
    {"slow_conv*", kBefore<CheckListLengths>},
    {"_slow_conv*", kBefore<CheckListLengths>},
    {"thnn_conv2d", kBefore<CheckListLengths>},
    {"reflection_pad*", kBefore<CheckListLengths>},
    {"replication_pad*", kBefore<CheckListLengths>},
    {"div*", kBefore<CheckDivision>},
    {"_lazy_clone", kBefore<RefuseLazyClone>},
    {"_reshape_alias", {.after = CheckBounds}},
    {"sparse_coo_tensor", {.after = CheckSparse}},
    {"sparse_compressed_tensor", {.after = CheckSparse}},
    {"sparse_csr_tensor", {.after = CheckSparse}},
    {"sparse_csc_tensor", {.after = CheckSparse}},
    {"sparse_bsr_tensor", {.after = CheckSparse}},
    {"sparse_bsc_tensor", {.after = CheckSparse}},
    {"_sparse_coo_tensor_unsafe", {.after = CheckSparse}},
    {"_sparse_coo_tensor_with_dims_and_tensors", {.after = CheckSparse}},
};

}  // namespace

Guard GuardFor(std::string_view name) {
  const Entry* found = std::ranges::find_if(kGuards, [&](const Entry& entry) {
    return entry.op.ends_with('*') ? name.starts_with(entry.op.substr(0, entry.op.size() - 1))
                                   : name == entry.op;
  });
  return found != std::end(kGuards) ? found->guard : Guard{};
}

}  // namespace gangway::pytorch
