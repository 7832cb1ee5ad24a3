// A pure fallback op on host tensors.
#include <algorithm>
#include <array>

#include "plain.h"
#include "shortcuts.h"

namespace gangway::internal {
namespace {

constexpr size_t kMaxPlainArgs = 6;
// A quick op on no more than this is over before timing it would tell anything.
constexpr size_t kTinyBytes = 1024;

[[gnu::noinline]] bool WritePlain(const Value& value, gw_value& to) {
  const auto* device = value.As<Device>();
  if (value.As<Value::List>() != nullptr || (device != nullptr && device->is_gpu())) return false;
  to = ToAbiScalar(value);
  return true;
}

// A tensor argument, and its form in the plugin.
struct PlainOperand {
  HandleState* state;
  size_t argument;
  Ref<TensorBox> value;
  Ref<LegacyValue> form;
  gw_handle* handle = nullptr;  // null until it is lent
  // Who owns the handle: the form, which was there or is new, or else this call or a twin operand.
  enum class Holder : uint8_t { kOldForm, kNewForm, kCall, kTwin } holder = Holder::kOldForm;
};

class PlainOperands {
 public:
  explicit PlainOperands(const Plugin& plugin) : plugin_(plugin) {}
  PlainOperands(const PlainOperands&) = delete;
  PlainOperands& operator=(const PlainOperands&) = delete;
  ~PlainOperands() {
    for (PlainOperand& operand : *this) {
      if (operand.holder == PlainOperand::Holder::kCall)
        plugin_.table().release(plugin_.legacy(), operand.handle);
      std::destroy_at(&operand);
    }
  }

  PlainOperand& Add(HandleState& state, size_t argument) {
    return *new (end_++) PlainOperand{&state, argument};
  }
  PlainOperand* begin() { return items_; }
  PlainOperand* end() { return end_; }

 private:
  const Plugin& plugin_;
  PlainOperand* end_ = items_;
  union {
    PlainOperand items_[kMaxPlainArgs];
  };
};

// Finds the operand's form, or sees that one share would make it. Adds its size to `bytes`.
bool Examine(Core& core, const LoadedPlugin& loaded, PlainOperand& operand, gw_value& described,
             size_t& bytes) {
  const auto look = [&](TensorBox& value, absl::Span<const HandleState::Form> forms) {
    operand.value = Ref<TensorBox>::Share(&value);
    LegacyValue* form = AsLegacy(value);
    for (const HandleState::Form& cached : forms) {
      if (cached.tensor.type() == loaded.plugin->type() && !cached.copied && !cached.for_users &&
          !cached.tensor.device().is_gpu()) {
        form = AsLegacy(cached.tensor);
      }
    }
    operand.form = Ref<LegacyValue>::Share(form);
    return true;
  };
  if (!operand.state->Peek(look)) return GiveUp();
  Dims shape;
  if (const DenseTensor* dense = AsDenseHost(*operand.value)) {
    if (!IsPlain(*dense)) return GiveUp();
    shape = dense->shape();
    bytes += std::min(dense->size_bytes(), kSmallBytes + 1);
  } else {
    const LegacyValue* legacy = AsLegacy(*operand.value);
    if (legacy == nullptr || !IsPlain(*legacy)) return GiveUp();
    shape = legacy->shape();
    bytes += std::min(legacy->size_bytes(), kSmallBytes + 1);
  }
  described.kind = GW_VALUE_TENSOR;
  described.as.tensor = {nullptr, GW_FORM_DENSE, *ToDLPack(operand.value->dtype()),
                         static_cast<int32_t>(shape.size())};
  if (!operand.form) return TakesOneShare(core, loaded, *AsDenseHost(*operand.value));
  operand.handle = operand.form->handle();
  return &operand.form->plugin() == loaded.plugin.get();
}

// Makes a form of a handle that was lent for the call.
[[gnu::noinline]] absl::Status GiveForm(const LoadedPlugin& loaded, PlainOperand& operand) {
  operand.holder = PlainOperand::Holder::kTwin;  // the handle is taken, come what may
  GW_ASSIGN_OR_RETURN(operand.form,
                      LegacyValue::TakeWrapper(loaded.Share(), operand.handle,
                                               *AsDenseHost(*operand.value), Device::Cpu()));
  operand.holder = PlainOperand::Holder::kNewForm;
  return absl::OkStatus();
}

absl::Status LendPlain(const Call& call, PlainOperands& operands, PlainOperand& operand) {
  for (const PlainOperand* twin = operands.begin(); twin != &operand; ++twin) {
    if (twin->state != operand.state) continue;
    operand.handle = twin->handle;
    operand.holder = PlainOperand::Holder::kTwin;
    return absl::OkStatus();
  }
  const Plugin& plugin = *call.legacy->plugin;
  const DenseTensor& dense = *AsDenseHost(*operand.value);
  ConversionCounters& row = plugin.lend_row();
  const SampledTimer timer(row.calls, row.ns);
  GW_ASSIGN_OR_RETURN(operand.handle, plugin.Wrap(dense, Device::Cpu()));
  operand.holder = PlainOperand::Holder::kCall;
  if (!operand.state->SeemsTemporary()) GW_RETURN_IF_ERROR(GiveForm(*call.legacy->loaded, operand));
  row.RecordShare(dense.size_bytes(), &call.op->counters);
  return absl::OkStatus();
}

[[gnu::noinline]] void KeepForm(PlainOperand& operand) {
  operand.state->AddForm({AnyTensor(std::move(operand.form)), /*copied=*/false},
                         operand.value->memory()->buffer());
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
bool IsIndependent(const LegacyValue& result, PlainOperands& operands) {
  if (result.device().is_gpu() || result.dtype() == DType::kOpaque) return GiveUp();
  if (result.storage_id() == 0) return true;
  return std::ranges::none_of(operands, [&](const PlainOperand& operand) {
    if (operand.form) return operand.form->storage_id() == result.storage_id();
    gw_tensor_info info = {.struct_size = sizeof(info)};
    return !result.plugin().Call(&gw_plugin::inspect, operand.handle, &info).ok() ||
           info.storage_id == result.storage_id();
  });
}

// `only` is the sink's one tensor, if that has been taken. Sets `bytes` to the size of the results.
[[gnu::noinline]] absl::Status FinishInGeneral(Core& core, const Call& call, PlainOperands& plain,
                                               PlainSink& sink, Ref<LegacyValue> only,
                                               absl::Status status, size_t& bytes) {
  Invocation invocation(core, call, nullptr);
  for (PlainOperand& operand : plain) {
    if (operand.holder == PlainOperand::Holder::kCall)
      status.Update(GiveForm(*call.legacy->loaded, operand));
    Operand& general = invocation.operands.emplace_back(*operand.state, operand.argument,
                                                        AnyTensor(operand.value), false);
    const Ref<LegacyValue>& form =
        operand.form ? operand.form
                     : std::ranges::find(plain, operand.state, &PlainOperand::state)->form;
    if (form) general.form.emplace(Ref<TensorBox>(form));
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
  if (op == nullptr || op->flags != 0 || !op->allowed || call.args.size() > kMaxPlainArgs ||
      (patience == Patience::kOnlyIfQuick && !op->pace.quick())) {
    return GiveUp();
  }
  std::array<gw_value, kMaxPlainArgs> args;
  PlainOperands operands(*op->plugin);
  size_t bytes = 0;
  for (size_t i = 0; i < call.args.size(); ++i) {
    const auto* tensor = call.args[i].As<TensorHandle>();
    if (tensor == nullptr) {
      if (!WritePlain(call.args[i], args[i])) return GiveUp();
      continue;
    }
    if (!Examine(core, *op->loaded, operands.Add(tensor->state(), i), args[i], bytes))
      return GiveUp();
  }
  if (patience == Patience::kOnlyIfQuick && bytes > kSmallBytes) return GiveUp();

  const bool brief = bytes <= kTinyBytes && op->pace.quick();
  const uint64_t weight = brief ? SampleWeight(call.op->counters.fallback_calls) : 1;
  std::optional<Stopwatch> stopwatch;
  if (weight != 0) stopwatch.emplace();
  absl::Status status;
  for (PlainOperand& operand : operands) {
    if (operand.handle == nullptr) status = LendPlain(call, operands, operand);
    if (!status.ok()) [[unlikely]] {
      break;
    }
    args[operand.argument].as.tensor.handle = operand.handle;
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
    absl::StatusOr<Ref<LegacyValue>> taken = LegacyValue::Take(op->loaded->Share(), sink.only);
    if (taken.ok()) [[likely]] {
      only = *std::move(taken);
    } else {
      status.Update(taken.status());
    }
  }
  size_t result_bytes = 0;
  if (status.ok() && only && IsIndependent(*only, operands)) [[likely]] {
    result_bytes = only->size_bytes();
    values->emplace_back(AnyTensor(std::move(only)));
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
    if (operand.holder == PlainOperand::Holder::kNewForm) KeepForm(operand);
  }
  if (result_bytes > bytes && bytes <= kSmallBytes) op->pace.NoteGrowth();
  return true;
}

}  // namespace gangway::internal
