#include "shortcuts.h"

#include <algorithm>

namespace gangway::internal {
namespace {

constexpr size_t kMaxPlainTensors = 6;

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

struct ReleaseHandle {
  void operator()(gw_handle* handle) const { plugin->table().release(plugin->legacy(), handle); }

  const Plugin* plugin;
};

// A tensor argument, and its form in the plugin.
struct PlainOperand {
  PlainOperand(HandleState& state, size_t argument) : state(&state), argument(argument) {}

  HandleState* state;
  size_t argument;
  std::optional<AnyTensor> value;
  std::optional<AnyTensor> form;
  ConversionCounters* share = nullptr;  // set if it has to be lent
  gw_handle* handle = nullptr;
  std::unique_ptr<gw_handle, ReleaseHandle> lent_for_call;  // in place of a form
};
using PlainOperands = absl::InlinedVector<PlainOperand, kMaxPlainTensors>;

// Finds the operand's form, or sees that one share is all that the planner would do.
bool Examine(Core& core, const Plugin& plugin, PlainOperand& operand) {
  if (!operand.state->Peek(operand.value, plugin.type(), operand.form)) return false;
  const auto* dense = operand.value->As<DenseHostTensor>();
  if (dense != nullptr) {
    if (!IsPlain(*dense)) return false;
  } else {
    const LegacyValue* legacy = AsLegacy(*operand.value);
    if (legacy == nullptr || !IsPlain(*legacy)) return false;
    if (&legacy->plugin() == &plugin) operand.form = operand.value;
  }
  if (operand.form) {
    const LegacyValue& form = *AsLegacy(*operand.form);
    operand.handle = form.handle();
    return &form.plugin() == &plugin;
  }
  if (dense == nullptr || dense->shape().size() > plugin.max_rank() || !core.router().pristine())
    return false;
  const auto hops =
      core.router().Plan(*operand.value, {plugin.type(), Device::Cpu(), CopyPolicy::kIfNeeded});
  if (!hops.ok() || hops->size() != 1 || hops->front().reason) return false;
  operand.share = hops->front().edge->counters;
  return true;
}

absl::Status LendPlain(Core& core, const Call& call, PlainOperands& operands,
                       PlainOperand& operand) {
  for (const PlainOperand* twin = operands.data(); twin != &operand; ++twin) {
    if (twin->state != operand.state) continue;
    operand.handle = twin->handle;
    operand.form = twin->form;
    operand.share = nullptr;
    return absl::OkStatus();
  }
  Plugin& plugin = *call.legacy->plugin;
  const DenseTensor& dense = *operand.value->box().memory();
  const ShareTimer timer(*operand.share);
  // No result of an immutable runtime needs tracing back to an operand, so a bare handle will do.
  if (plugin.immutable() && operand.state->SeemsTemporary()) {
    GW_ASSIGN_OR_RETURN(operand.handle, plugin.Wrap(dense, Device::Cpu()));
    operand.lent_for_call = {operand.handle, {&plugin}};
  } else {
    GW_ASSIGN_OR_RETURN(
        Ref<LegacyValue> wrapped,
        LegacyValue::Wrap(plugin, dense, core.Context(*call.options, Device::Cpu())));
    operand.handle = wrapped->handle();
    operand.form.emplace(LegacyTensor(std::move(wrapped)));
  }
  operand.share->RecordShare(dense.size_bytes(), &call.op->counters);
  return absl::OkStatus();
}

// Whether a result aliases an operand or another result, which takes the general path to settle.
bool AnyAlias(absl::Span<const PlainOperand> operands, const AbiResults& results) {
  for (const AbiResults::Tensor& result : results.tensors) {
    if (result.value->device().is_gpu() || result.value->dtype() == DType::kOpaque) return true;
    const uintptr_t id = result.value->storage_id();
    if (id == 0) continue;
    if (results.tensors.size() > 1) return true;
    for (const PlainOperand& operand : operands) {
      if (AsLegacy(*operand.form)->storage_id() == id) return true;
    }
  }
  return false;
}

[[gnu::noinline]] absl::Status FinishInGeneral(Core& core, const Call& call,
                                               absl::Span<PlainOperand> plain, AbiResults& results,
                                               absl::Status status) {
  Invocation invocation(core, call, nullptr);
  for (const PlainOperand& operand : plain) {
    invocation.operands.emplace_back(*operand.state, operand.argument, *operand.value, false).form =
        operand.form;
  }
  if (status.ok()) status = SettleResults(invocation, *call.legacy, results);
  return invocation.Blame(status);
}

}  // namespace

[[gnu::flatten]] bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                                       absl::StatusOr<Values>& values) {
  const LegacyOp* op = call.legacy;
  if (op == nullptr || op->flags != 0 || !op->allowed || call.kernels[0] != nullptr ||
      !call.effects.empty() || call.options->device ||
      (patience == Patience::kOnlyIfQuick && !op->pace.quick())) {
    return false;
  }
  AbiCall abi(op->op, call.args, call.attrs, nullptr);
  if (abi.names_gpu() || abi.num_tensors() > kMaxPlainTensors) return false;
  PlainOperands operands;
  size_t bytes = 0;
  for (size_t i = 0; i < call.args.size(); ++i) {
    const auto* tensor = call.args[i].As<TensorHandle>();
    if (tensor == nullptr) continue;
    if (!Examine(core, *op->plugin, operands.emplace_back(tensor->state(), i))) return false;
    bytes += std::min(operands.back().value->size_bytes(), kSmallBytes + 1);
  }
  // Any others are in lists or attributes.
  if (operands.size() != abi.num_tensors() ||
      (patience == Patience::kOnlyIfQuick && bytes > kSmallBytes))
    return false;

  const Stopwatch stopwatch;
  absl::Status status;
  for (size_t i = 0; i < operands.size() && status.ok(); ++i) {
    if (operands[i].share != nullptr) status = LendPlain(core, call, operands, operands[i]);
    abi.SetTensor(i, *operands[i].value, operands[i].handle);
  }
  AbiResults results(*values);
  if (status.ok()) {
    call.op->counters.fallback_calls.Add();
    status = op->plugin->Call(&gw_plugin::execute, abi.On(Device::Cpu()), results.sink());
    status.Update(results.Take(*op->plugin));
  }
  const bool grew = status.ok() && results.size_bytes() > bytes;
  if (!status.ok() || AnyAlias(operands, results)) [[unlikely]] {
    status = FinishInGeneral(core, call, absl::MakeSpan(operands), results, std::move(status));
  } else {
    for (AbiResults::Tensor& result : results.tensors)
      *result.slot = LegacyTensor(std::move(result.value));
  }

  const uint64_t ns = stopwatch.ElapsedNs();
  call.op->counters.fallback_ns.Add(ns);
  if (!status.ok()) [[unlikely]] {
    values = std::move(status);
    return true;
  }
  for (PlainOperand& operand : operands) {
    if (operand.share == nullptr || !operand.form) continue;
    operand.state->AddForm({*std::move(operand.form), /*copied=*/false},
                           operand.value->box().memory()->buffer());
  }
  if (bytes <= kSmallBytes) {
    if (grew) op->pace.NoteGrowth();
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
