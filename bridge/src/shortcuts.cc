#include "shortcuts.h"

#include <algorithm>

namespace gangway::internal {
namespace {

constexpr size_t kMaxPlainArgs = 8;

bool IsPlain(const DenseTensor& tensor) {
  const Allocation& allocation = *tensor.buffer()->allocation();
  return allocation.allocator().info().kind == MemoryKind::kPageable && !allocation.on_device();
}

// Whether the value is as it was made, and no device or outsider has a say in its memory.
bool IsPlain(const LegacyValue& value) {
  if (value.device().is_gpu() || !IsDense(value.dtype()) || value.lazy() || value.is_volatile())
    return false;
  return value.home() == nullptr || (!value.left_behind() && IsPlain(*value.home()));
}

// A tensor argument, and its form in the plugin.
struct PlainOperand {
  std::optional<AnyTensor> value;
  std::optional<AnyTensor> form;
  LegacyValue* legacy = nullptr;
};

// Shares a dense tensor with the plugin, if that is all that the planner would do.
bool LendPlain(Core& core, const Call& call, HandleState& handle, PlainOperand& operand) {
  Plugin& plugin = *call.legacy->plugin;
  const auto* dense = operand.value->As<DenseHostTensor>();
  if (dense == nullptr || !core.router().pristine()) return false;
  const auto hops =
      core.router().Plan(*operand.value, {plugin.type(), Device::Cpu(), CopyPolicy::kIfNeeded});
  if (!hops.ok() || hops->size() != 1 || hops->front().reason) return false;
  ConversionCounters& row = *hops->front().edge->counters;
  const ShareTimer timer(row);
  auto wrapped = LegacyValue::Wrap(plugin, *dense, core.Context(*call.options, Device::Cpu()));
  if (!wrapped.ok()) return false;
  row.RecordShare(dense->size_bytes(), &call.op->counters);
  operand.form.emplace(LegacyTensor(*std::move(wrapped)));
  handle.AddForm({*operand.form, /*copied=*/false}, dense->buffer());
  return true;
}

// Adds what the op will read to `bytes`.
bool LoadPlain(Core& core, const Call& call, HandleState& handle, PlainOperand& operand,
               size_t& bytes) {
  Plugin& plugin = *call.legacy->plugin;
  if (!handle.Peek(operand.value, plugin.type(), operand.form)) return false;
  if (const LegacyValue* legacy = AsLegacy(*operand.value)) {
    if (!IsPlain(*legacy)) return false;
    if (&legacy->plugin() == &plugin) operand.form = operand.value;
  } else if (const auto* dense = operand.value->As<DenseHostTensor>();
             dense == nullptr || !IsPlain(*dense)) {
    return false;
  }
  if (!operand.form && !LendPlain(core, call, handle, operand)) return false;
  operand.legacy = AsLegacy(*operand.form);
  bytes += std::min(operand.value->size_bytes(), kSmallBytes + 1);
  return &operand.legacy->plugin() == &plugin;
}

// Whether a result aliases an operand or another result, which takes the general path to settle.
bool AnyAlias(absl::Span<const PlainOperand> operands, const AbiResults& results) {
  for (const AbiResults::Tensor& result : results.tensors) {
    if (result.value->device().is_gpu()) return true;
    const uintptr_t id = result.value->storage_id();
    if (id == 0) continue;
    if (results.tensors.size() > 1) return true;
    for (const PlainOperand& operand : operands) {
      if (operand.legacy != nullptr && operand.legacy->storage_id() == id) return true;
    }
  }
  return false;
}

[[gnu::noinline]] absl::Status FinishInGeneral(Core& core, const Call& call,
                                               absl::Span<PlainOperand> plain, AbiResults& results,
                                               absl::Status status) {
  Invocation invocation(core, call, nullptr);
  for (size_t i = 0; i < plain.size(); ++i) {
    if (plain[i].legacy == nullptr) continue;
    invocation.operands
        .emplace_back(call.args[i].As<TensorHandle>()->state(), i, *plain[i].value, false)
        .form = plain[i].form;
  }
  if (status.ok()) status = SettleResults(invocation, *call.legacy, results);
  return invocation.Blame(status);
}

}  // namespace

[[gnu::flatten]] bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                                       absl::StatusOr<Values>& values) {
  const LegacyOp* op = call.legacy;
  if (op == nullptr || op->flags != 0 || !op->allowed || call.kernels[0] != nullptr ||
      !call.effects.empty() || call.args.size() > kMaxPlainArgs || call.options->device ||
      (patience == Patience::kOnlyIfQuick && !op->pace.quick())) {
    return false;
  }
  const Stopwatch stopwatch;
  AbiCall abi(op->op, call.args, call.attrs, nullptr);
  if (abi.names_gpu()) return false;
  absl::InlinedVector<PlainOperand, kMaxPlainArgs> operands;
  size_t num_tensors = 0;
  size_t bytes = 0;
  for (const Value& arg : call.args) {
    PlainOperand& operand = operands.emplace_back();
    const auto* tensor = arg.As<TensorHandle>();
    if (tensor == nullptr) continue;
    if (!LoadPlain(core, call, tensor->state(), operand, bytes)) return false;
    abi.SetTensor(num_tensors++, *operand.form, operand.legacy->handle());
  }
  // Any others are in lists or attributes.
  if (num_tensors != abi.num_tensors() ||
      (patience == Patience::kOnlyIfQuick && bytes > kSmallBytes))
    return false;

  AbiResults results(*values);
  absl::Status status =
      op->plugin->Call(&gw_plugin::execute, abi.On(Device::Cpu()), results.sink());
  status.Update(results.Take(*op->plugin));
  if (!status.ok() || AnyAlias(operands, results)) [[unlikely]] {
    status = FinishInGeneral(core, call, absl::MakeSpan(operands), results, std::move(status));
  } else {
    for (AbiResults::Tensor& result : results.tensors)
      *result.slot = LegacyTensor(std::move(result.value));
  }

  const uint64_t ns = stopwatch.ElapsedNs();
  call.op->counters.fallback_calls.Add();
  call.op->counters.fallback_ns.Add(ns);
  if (!status.ok()) [[unlikely]] {
    values = std::move(status);
  } else if (bytes <= kSmallBytes) {
    op->pace.Note(ns);
  }
  return true;
}

[[gnu::flatten]] bool TryPlainView(Core& core, const TensorHandle& handle,
                                   std::optional<AnyTensor>& dense) {
  std::optional<AnyTensor> value;
  std::optional<AnyTensor> cached;
  if (!handle.state().Peek(value, kTypeOf<DenseHostTensor>, cached)) return false;
  LegacyValue* legacy = AsLegacy(*value);
  if (legacy == nullptr || !IsPlain(*legacy) ||
      legacy->plugin().host().ledger != core.host.ledger || !core.router().pristine()) {
    return false;
  }
  ConversionCounters& row = legacy->plugin().view_row();
  const ShareTimer timer(row);
  const absl::StatusOr<const DenseTensor*> home = legacy->FindHome();
  if (!home.ok() || !IsPlain(**home)) return false;
  row.RecordShare((*home)->size_bytes(), nullptr);
  dense.emplace(*DenseHostTensor::From(**home));
  return true;
}

}  // namespace gangway::internal
