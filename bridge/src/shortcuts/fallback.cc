// A pure fallback op on host tensors.
#include <algorithm>
#include <array>

#include "absl/base/no_destructor.h"
#include "bridge/src/copy_on_write.h"
#include "bridge/src/eager.h"
#include "plain.h"
#include "shortcuts.h"

namespace gangway::internal {
namespace {

constexpr size_t kMaxPlainArgs = 6;
// A quick op on no more than this is over before timing it would tell anything.
constexpr size_t kTinyBytes = 1024;

// A tensor argument, and its handle in the plugin.
struct PlainOperand {
  enum class Holder : uint8_t {
    kOther,     // the value itself, a form that it had already, or an earlier operand
    kNobody,    // it has yet to be lent
    kCall,      // it is lent for this call alone
    kNewForm,   // which the argument is to keep
    kReleased,  // the caller gave it up, and only the framework has it now
  };

  gw_handle*& handle() const { return described->as.tensor.handle; }

  HandleState* state;
  gw_value* described;
  Ref<TensorBox> value;
  Ref<LegacyValue> form;  // null if the value is the plugin's own
  Holder holder = Holder::kOther;
};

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

class PlainCall {
 public:
  PlainCall(Core& core, const Call& call)
      : core_(core), call_(call), loaded_(*call.legacy->loaded), plugin_(*loaded_.plugin) {}
  PlainCall(const PlainCall&) = delete;
  PlainCall& operator=(const PlainCall&) = delete;
  ~PlainCall() {
    for (PlainOperand& operand : operands()) {
      if (operand.holder == Holder::kCall)
        plugin_.table().release(plugin_.legacy(), operand.handle());
      std::destroy_at(&operand);
    }
  }

  // Whether all arguments are plain.
  bool Examine() {
    gw_value* described = args_.data();
    for (const Value& argument : call_.args) {
      const auto* tensor = argument.As<TensorHandle>();
      if (tensor == nullptr ? !WriteScalar(argument, *described)
                            : !Examine(*new (end_++) PlainOperand{&tensor->state(), described}))
          [[unlikely]] {
        return false;
      }
      ++described;
    }
    return true;
  }
  // Of the tensors, though it may understate a size that is not small.
  size_t bytes() const { return bytes_; }

  // Gives up if the plugin refuses an operand, or keeps one that it must not.
  bool Run(absl::StatusOr<Values>& values) {
    Pace& pace = call_.legacy->pace;
    OpCounters& counters = call_.op->counters;
    const bool brief = bytes_ <= kTinyBytes && pace.quick();
    const uint64_t weight = brief ? SampleWeight(counters.fallback_calls) : 1;
    std::optional<Stopwatch> stopwatch;
    if (weight != 0) [[unlikely]] {
      stopwatch.emplace();
    }
    if (lends_) {
      if (!LendAll()) [[unlikely]] {
        return false;
      }
      if (stopwatch) [[unlikely]] {
        plugin_.lend_row().ns.Add(weight * stopwatch->ElapsedNs());
      }
    }
    const size_t result_bytes = Execute(values);
    if (must_not_keep_ && values.ok() && MayKeepOperands(*values)) [[unlikely]] {
      values->clear();
      return false;
    }
    counters.fallback_calls.Add();
    if (stopwatch) [[unlikely]] {
      const uint64_t ns = stopwatch->ElapsedNs();
      counters.fallback_ns.Add(weight * ns);
      if (values.ok() && bytes_ <= kSmallBytes) pace.Note(ns);
    }
    if (result_bytes > bytes_ && bytes_ <= kSmallBytes) [[unlikely]] {
      pace.NoteGrowth();
    }
    if (has_new_forms_ && values.ok()) [[unlikely]] {
      KeepForms();
    }
    return true;
  }

 private:
  using Holder = PlainOperand::Holder;

  absl::Span<PlainOperand> operands() { return {operands_, static_cast<size_t>(end_ - operands_)}; }

  [[gnu::noinline]] static bool WriteScalar(const Value& value, gw_value& to) {
    const auto* device = value.As<Device>();
    if (value.As<Value::List>() != nullptr || (device != nullptr && device->is_gpu())) return false;
    to = ToAbiScalar(value);
    return true;
  }

  static bool MayKeepOperands(const Values& values) {
    bool keeps = false;
    for (const Value& value : values) {
      ForEachTensor(value, [&](const TensorHandle& tensor) {
        LegacyValue& result = *AsLegacy(*tensor.state().Latest());
        keeps =
            keeps || result.dtype() == DType::kOpaque || KeepsWritableMemory(result).value_or(true);
      });
    }
    return keeps;
  }

  // Finds the operand's handle, or sees that one share would make it.
  bool Examine(PlainOperand& operand) {
    const auto look = [&](TensorBox& value, absl::Span<const HandleState::Form> forms) {
      operand.value = Ref<TensorBox>::Share(&value);
      for (const HandleState::Form& cached : forms) {
        LegacyValue* form = AsLegacy(cached.tensor);
        if (form == nullptr || &form->plugin() != &plugin_ || cached.copied || cached.for_users ||
            form->device().is_gpu()) {
          continue;
        }
        operand.form = Ref<LegacyValue>::Share(form);
        break;
      }
      return true;
    };
    if (!operand.state->Peek(look)) [[unlikely]] {
      return false;
    }
    TensorBox& value = *operand.value;
    const DenseHostTensor* dense = AsDenseHost(value);
    const LegacyValue* own = AsLegacy(value);
    if (dense != nullptr ? !IsPlain(*dense) : own == nullptr || !IsPlain(*own)) [[unlikely]] {
      return false;
    }
    bytes_ += std::min(value.size_bytes(), kSmallBytes + 1);
    if (call_.options->eager && dense != nullptr && plugin_.immutable())
      must_not_keep_ |= dense->buffer()->writable_outside();
    if (operand.form) own = operand.form.get();
    operand.described->kind = GW_VALUE_TENSOR;
    operand.described->as.tensor = {own != nullptr ? own->handle() : nullptr, GW_FORM_DENSE,
                                    *ToDLPack(value.dtype()),
                                    static_cast<int32_t>(value.shape().size())};
    if (own != nullptr) {
      may_release_ |= own->home() == nullptr;
      return &own->plugin() == &plugin_;
    }
    operand.holder = Holder::kNobody;
    lends_ = true;
    return TakesOneShare(core_, loaded_, *dense);
  }

  bool LendAll() {
    size_t count = 0;
    size_t bytes = 0;
    for (PlainOperand& operand : operands()) {
      if (operand.holder != Holder::kNobody) continue;
      if (const PlainOperand& first = FirstLike(operand); &first != &operand) [[unlikely]] {
        operand.handle() = first.handle();
        operand.holder = Holder::kOther;
        continue;
      }
      operand.handle() = plugin_.TryWrap(*AsDenseHost(*operand.value));
      if (operand.handle() == nullptr) [[unlikely]] {
        return false;
      }
      operand.holder = Holder::kCall;
      if (!operand.state->SeemsTemporary() && !GiveForm(operand).ok()) return false;
      ++count;
      bytes += operand.value->size_bytes();
    }
    plugin_.lend_row().calls.Add(count);
    plugin_.lend_row().bytes_shared.Add(bytes);
    call_.op->counters.bytes_shared.Add(bytes);
    return true;
  }

  // The first operand that is the same handle.
  const PlainOperand& FirstLike(const PlainOperand& operand) const {
    const PlainOperand* first = operands_;
    while (first->state != operand.state) ++first;
    return *first;
  }

  // Makes a form of a handle that was lent for the call.
  [[gnu::noinline]] absl::Status GiveForm(PlainOperand& operand) {
    operand.holder = Holder::kOther;  // the handle is taken, come what may
    GW_ASSIGN_OR_RETURN(operand.form,
                        LegacyValue::TakeWrapper(loaded_.Share(), operand.handle(),
                                                 *AsDenseHost(*operand.value), Device::Cpu()));
    operand.holder = Holder::kNewForm;
    has_new_forms_ = true;
    return absl::OkStatus();
  }

  [[gnu::noinline]] void KeepForms() {
    for (PlainOperand& operand : operands()) {
      if (operand.holder != Holder::kNewForm) continue;
      operand.state->AddForm({AnyTensor(std::move(operand.form)), /*copied=*/false},
                             operand.value->memory()->buffer());
    }
  }

  // Releases the results of earlier ops that only this call's arguments refer to.
  [[gnu::flatten]] static void ReleaseArgs(void* self) {
    static const absl::NoDestructor<absl::Status> kGivenUp(
        FailedPrecondition("the tensor was given up to an op, in a list that was moved from"));
    for (PlainOperand& operand : static_cast<PlainCall*>(self)->operands()) {
      LegacyValue* own = AsLegacy(*operand.value);
      if (own == nullptr || own->home() != nullptr || !operand.state->IsUnique()) continue;
      operand.state->Set(*kGivenUp);
      if (!own->IsUnique()) continue;
      own->ReleaseHandle();
      operand.holder = Holder::kReleased;
    }
  }

  // Gives the size of the results.
  size_t Execute(absl::StatusOr<Values>& values) {
    static constexpr std::array<const char*, kMaxPlainArgs> kNoNames{};
    const bool releases =
        may_release_ && call_.args_given_up && plugin_.immutable() && !must_not_keep_;
    const gw_call abi = {.struct_size = sizeof(abi),
                         .op = call_.legacy->op,
                         .args = args_.data(),
                         .names = kNoNames.data(),
                         .num_args = call_.args.size(),
                         .device = ToDLDevice(Device::Cpu()),
                         .release_args = releases ? &ReleaseArgs : nullptr,
                         .release_args_context = this,
                         .warnings = core_.WarningsOf(*call_.options)};
    const WriterScope writer(core_.rows.copy_on_write, core_.AllowsCopies(*call_.options),
                             &call_.op->counters);
    PlainSink sink(*values);
    AbiError error;
    const gw_code code = error.Catching(
        [&](gw_error* to) { return plugin_.table().execute(plugin_.legacy(), &abi, &sink, to); });
    if (code == GW_OK && sink.only != nullptr) [[likely]] {
      if (Ref<LegacyValue> only = LegacyValue::TryTakeFresh(loaded_.Share(), sink.only))
          [[likely]] {
        const size_t bytes = only->size_bytes();
        values->emplace_back(AnyTensor(std::move(only)));
        return bytes;
      }
    }
    return Settle(sink, error.ToStatus(code), values);
  }

  // The general path's end, for an error, several results, or one that may be an alias.
  [[gnu::noinline]] size_t Settle(PlainSink& sink, absl::Status status,
                                  absl::StatusOr<Values>& values) {
    const gw_value only = {GW_VALUE_TENSOR, {.tensor = {sink.only}}};
    if (!sink.others) sink.PassOn(&only, sink.only != nullptr ? 1 : 0);
    AbiResults& results = *sink.others;
    status.Update(results.Take(*loaded_.plugin));
    Invocation invocation(core_, call_, nullptr);
    for (PlainOperand& operand : operands()) {
      if (operand.holder == Holder::kCall) status.Update(GiveForm(operand));
      // An error names it, but a result that aliases it has nothing to be ordered with.
      if (operand.holder == Holder::kReleased && status.ok()) continue;
      Operand& general = invocation.operands.emplace_back(
          *operand.state, operand.described - args_.data(), AnyTensor(operand.value), false);
      const Ref<LegacyValue>& form = operand.form ? operand.form : FirstLike(operand).form;
      general.form.emplace(form ? Ref<TensorBox>(form) : operand.value);
    }
    const size_t bytes = status.ok() ? results.size_bytes() : 0;
    if (status.ok()) status = SettleResults(invocation, *call_.legacy, results);
    if (!status.ok()) values = invocation.Blame(status);
    return bytes;
  }

  Core& core_;
  const Call& call_;
  const LoadedPlugin& loaded_;
  const Plugin& plugin_;
  size_t bytes_ = 0;
  bool lends_ = false;
  bool may_release_ = false;
  bool must_not_keep_ = false;  // see CallOptions::eager
  bool has_new_forms_ = false;
  std::array<gw_value, kMaxPlainArgs> args_;
  PlainOperand* end_ = operands_;
  union {
    PlainOperand operands_[kMaxPlainArgs];  // made one by one, up to `end_`
  };
};

}  // namespace

[[gnu::flatten]] bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                                       absl::StatusOr<Values>& values) {
  const LegacyOp* op = call.legacy;
  const bool hurried = patience == Patience::kOnlyIfQuick;
  if (op == nullptr || op->flags != 0 || !op->allowed || call.args.size() > kMaxPlainArgs ||
      (hurried && !op->pace.quick())) [[unlikely]] {
    return false;
  }
  PlainCall plain(core, call);
  if (!plain.Examine() || (hurried && plain.bytes() > kSmallBytes)) [[unlikely]] {
    return false;
  }
  return plain.Run(values);
}

}  // namespace gangway::internal
