#include "shortcuts.h"

#include <algorithm>
#include <array>
#include <bit>

namespace gangway::internal {
namespace {

constexpr size_t kMaxPlainArgs = 6;
// A quick op on no more than this is over before timing it would tell anything.
constexpr size_t kTinyBytes = 1024;

// Calling a cold function keeps the ways out of a shortcut from being laid out in its middle.
[[gnu::cold, gnu::noinline]] bool GiveUp() { return false; }

[[gnu::noinline]] bool WritePlain(const Value& value, gw_value& to) {
  const auto* device = value.As<Device>();
  if (value.As<Value::List>() != nullptr || (device != nullptr && device->is_gpu())) return false;
  to = ToAbiScalar(value);
  return true;
}

bool IsPlain(const DenseTensor& tensor) {
  const Allocation& allocation = *tensor.buffer()->allocation();
  return allocation.allocator().info().kind == MemoryKind::kPageable && !allocation.on_device();
}

// Whether the value is as it was made, and no device or outsider has a say in its memory.
bool IsPlain(const LegacyValue& value) {
  if (value.device().is_gpu() || !IsDense(value.dtype()) || value.lazy() || value.is_volatile())
    return GiveUp();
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
  size_t bytes = 0;
  std::optional<AnyTensor> value;
  std::optional<AnyTensor> form;
  bool lend = false;  // whether it has yet to get one
  gw_handle* handle = nullptr;
  std::unique_ptr<gw_handle, ReleaseHandle> lent_for_call;  // in place of a form
};
using PlainOperands = absl::InlinedVector<PlainOperand, kMaxPlainArgs>;

[[gnu::noinline]] bool TakesOneShare(Core& core, const Plugin& plugin, const AnyTensor& tensor) {
  const auto hops =
      core.router().Plan(tensor, {plugin.type(), Device::Cpu(), CopyPolicy::kIfNeeded});
  return hops.ok() && hops->size() == 1 && !hops->front().reason;
}

// Finds the operand's form, or sees that one share is all that the planner would do.
bool Examine(Core& core, const LegacyOp& op, PlainOperand& operand) {
  const Plugin& plugin = *op.plugin;
  if (!operand.state->Peek(operand.value, plugin.type(), operand.form)) return GiveUp();
  const auto* dense = operand.value->As<DenseHostTensor>();
  if (dense != nullptr) {
    if (!IsPlain(*dense)) return GiveUp();
    operand.bytes = dense->size_bytes();
  } else {
    const LegacyValue* legacy = AsLegacy(*operand.value);
    if (legacy == nullptr || !IsPlain(*legacy)) return GiveUp();
    operand.bytes = legacy->size_bytes();
    if (&legacy->plugin() == &plugin) operand.form = operand.value;
  }
  if (operand.form) {
    const LegacyValue& form = *AsLegacy(*operand.form);
    operand.handle = form.handle();
    return &form.plugin() == &plugin;
  }
  if (dense == nullptr || dense->shape().size() > plugin.max_rank() || !core.router().pristine())
    return GiveUp();
  // All that a route from plain memory depends on. Most operands are like the one before.
  const MemoryTraits traits = MemoryTraits::Of(*dense);
  const uint32_t likeness = 1U << 16 | static_cast<uint32_t>(dense->dtype()) << 8 |
                            std::countr_zero(traits.address | Allocator::kAlignment) << 3 |
                            traits.compact << 2 | traits.negative_strides << 1 |
                            uint32_t{traits.read_only};
  operand.lend = true;
  if (op.known_to_share.load(std::memory_order_relaxed) == likeness) [[likely]] {
    return true;
  }
  if (!TakesOneShare(core, plugin, *operand.value)) return GiveUp();
  op.known_to_share.store(likeness, std::memory_order_relaxed);
  return true;
}

absl::Status LendPlain(Core& core, const Call& call, PlainOperands& operands,
                       PlainOperand& operand) {
  for (const PlainOperand* twin = operands.data(); twin != &operand; ++twin) {
    if (twin->state != operand.state) continue;
    operand.handle = twin->handle;
    operand.form = twin->form;
    operand.lend = false;
    return absl::OkStatus();
  }
  Plugin& plugin = *call.legacy->plugin;
  const DenseTensor& dense = *operand.value->box().memory();
  const ShareTimer timer(plugin.lend_row());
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
  plugin.lend_row().RecordShare(dense.size_bytes(), &call.op->counters);
  return absl::OkStatus();
}

// Takes the one tensor that most ops return, and passes anything else on.
struct PlainSink : gw_result_sink {
  explicit PlainSink(Values& values) : gw_result_sink{&Set}, values(values) {}

  static void Set(gw_result_sink* sink, const gw_value* results, size_t count) {
    auto& self = *static_cast<PlainSink*>(sink);
    if (count == 1 && results->kind == GW_VALUE_TENSOR && results->as.tensor.handle != nullptr)
        [[likely]] {
      self.only = results->as.tensor.handle;
    } else {
      self.PassOn(results, count);
    }
  }
  [[gnu::noinline]] void PassOn(const gw_value* results, size_t count) {
    others = std::make_unique<AbiResults>(values);
    others->sink()->set(others->sink(), results, count);
  }

  Values& values;
  gw_handle* only = nullptr;
  std::unique_ptr<AbiResults> others;
};

// Whether a result is on the host and aliases no operand, so that there is nothing to settle.
bool IsIndependent(const LegacyValue& result, const PlainOperands& operands) {
  if (result.device().is_gpu() || result.dtype() == DType::kOpaque) return GiveUp();
  return result.storage_id() == 0 ||
         std::ranges::none_of(operands, [&](const PlainOperand& operand) {
           return AsLegacy(*operand.form)->storage_id() == result.storage_id();
         });
}

// `only` is the sink's one tensor, if that has been taken. Sets `bytes` to the size of the results.
[[gnu::noinline]] absl::Status FinishInGeneral(Core& core, const Call& call,
                                               const PlainOperands& plain, PlainSink& sink,
                                               Ref<LegacyValue> only, absl::Status status,
                                               size_t& bytes) {
  Invocation invocation(core, call, nullptr);
  for (const PlainOperand& operand : plain) {
    invocation.operands.emplace_back(*operand.state, operand.argument, *operand.value, false).form =
        operand.form;
  }
  if (!sink.others) sink.PassOn(nullptr, 0);
  AbiResults& results = *sink.others;
  status.Update(results.Take(*call.legacy->plugin));
  if (only)
    results.tensors.push_back({&sink.values.emplace_back(), only->handle(), std::move(only)});
  if (!status.ok()) return invocation.Blame(status);
  bytes = results.size_bytes();
  return invocation.Blame(SettleResults(invocation, *call.legacy, results));
}

}  // namespace

[[gnu::flatten]] bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                                       absl::StatusOr<Values>& values) {
  const LegacyOp* op = call.legacy;
  if (op == nullptr || op->flags != 0 || !op->allowed || call.kernels[0] != nullptr ||
      !call.effects.empty() || call.options->device || !call.attrs.empty() ||
      call.args.size() > kMaxPlainArgs ||
      (patience == Patience::kOnlyIfQuick && !op->pace.quick())) {
    return GiveUp();
  }
  std::array<gw_value, kMaxPlainArgs> args;
  PlainOperands operands;
  size_t bytes = 0;
  for (size_t i = 0; i < call.args.size(); ++i) {
    const auto* tensor = call.args[i].As<TensorHandle>();
    if (tensor == nullptr) {
      if (!WritePlain(call.args[i], args[i])) return GiveUp();
      continue;
    }
    if (!Examine(core, *op, operands.emplace_back(tensor->state(), i))) return GiveUp();
    bytes += std::min(operands.back().bytes, kSmallBytes + 1);
  }
  if (patience == Patience::kOnlyIfQuick && bytes > kSmallBytes) return GiveUp();

  const bool brief = bytes <= kTinyBytes && op->pace.quick();
  const uint64_t weight = brief ? SampleWeight(call.op->counters.fallback_calls) : 1;
  std::optional<Stopwatch> stopwatch;
  if (weight != 0) stopwatch.emplace();
  absl::Status status;
  for (PlainOperand& operand : operands) {
    if (operand.lend) status = LendPlain(core, call, operands, operand);
    if (!status.ok()) [[unlikely]] {
      break;
    }
    const auto rank = static_cast<int32_t>(operand.value->shape().size());
    args[operand.argument] = {
        GW_VALUE_TENSOR,
        {.tensor = {operand.handle, GW_FORM_DENSE, *ToDLPack(operand.value->dtype()), rank}}};
  }
  PlainSink sink(*values);
  if (status.ok()) [[likely]] {
    static constexpr std::array<const char*, kMaxPlainArgs> kNoNames{};
    const gw_call abi = {sizeof(abi),     op->op,           args.data(),
                         kNoNames.data(), call.args.size(), ToDLDevice(Device::Cpu())};
    call.op->counters.fallback_calls.Add();
    status = op->plugin->Call(&gw_plugin::execute, &abi, static_cast<gw_result_sink*>(&sink));
  }
  Ref<LegacyValue> only;
  if (sink.only != nullptr) [[likely]] {
    absl::StatusOr<Ref<LegacyValue>> taken = LegacyValue::Take(*op->plugin, sink.only);
    if (taken.ok()) [[likely]] {
      only = *std::move(taken);
    } else {
      status.Update(taken.status());
    }
  }
  size_t result_bytes = 0;
  if (status.ok() && only && IsIndependent(*only, operands)) [[likely]] {
    result_bytes = only->size_bytes();
    values->emplace_back(LegacyTensor(std::move(only)));
  } else {
    status = FinishInGeneral(core, call, operands, sink, std::move(only), std::move(status),
                             result_bytes);
  }

  if (stopwatch) {
    const uint64_t ns = stopwatch->ElapsedNs();
    call.op->counters.fallback_ns.Add(weight * ns);
    if (status.ok() && bytes <= kSmallBytes) op->pace.Note(ns);
  }
  if (!status.ok()) [[unlikely]] {
    values = std::move(status);
    return true;
  }
  for (PlainOperand& operand : operands) {
    if (!operand.lend || !operand.form) continue;
    operand.state->AddForm({*std::move(operand.form), /*copied=*/false},
                           operand.value->box().memory()->buffer());
  }
  if (result_bytes > bytes && bytes <= kSmallBytes) op->pace.NoteGrowth();
  return true;
}

[[gnu::flatten]] bool TryPlainView(Core& core, const TensorHandle& handle,
                                   std::optional<AnyTensor>& value) {
  std::optional<AnyTensor> cached;
  if (!handle.state().Peek(value, kTypeOf<DenseHostTensor>, cached)) return GiveUp();
  LegacyValue* legacy = AsLegacy(*value);
  if (legacy == nullptr || !IsPlain(*legacy) ||
      legacy->plugin().host().ledger != core.host.ledger || !core.router().pristine()) {
    return GiveUp();
  }
  ConversionCounters& row = legacy->plugin().view_row();
  const ShareTimer timer(row);
  const absl::StatusOr<const DenseTensor*> home = legacy->FindHome();
  if (!home.ok() || !IsPlain(**home)) return GiveUp();
  row.RecordShare((*home)->size_bytes(), nullptr);
  return true;
}

}  // namespace gangway::internal
