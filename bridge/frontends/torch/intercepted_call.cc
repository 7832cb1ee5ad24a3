// Sends one of a thread's ATen calls through its runtime.
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <bit>
#include <cstring>
#include <exception>
#include <optional>
#include <utility>

#include "bridge/plugins/torch/error.h"
#include "bridge/plugins/torch/op.h"
#include "bridge/plugins/torch/own_calls.h"
#include "bridge/plugins/torch/types.h"
#include "device_fallback.h"
#include "interception.h"
#include "keys.h"
#include "shown_values.h"

namespace gangway::pytorch {
namespace {

// What one look at each of a call's arguments tells.
class Survey {
 public:
  explicit Survey(c10::ArrayRef<c10::IValue> arguments) {
    for (const c10::IValue& each : arguments)
      each.isTensor() ? Add(each.toTensor()) : AddOther(each);
  }

  uint64_t hash() const { return hash_; }
  // PyTorch is only tracing the op, as torch.export and torch.cond do.
  bool traced() const { return traced_; }
  bool tiny() const { return elements_ != 0 && elements_ <= kTinyElements; }
  bool has_autograd() const { return has_autograd_; }

 private:
  static constexpr int64_t kTinyElements = 256;

  void Mix(uint64_t word) { hash_ = (std::rotl(hash_, 23) ^ word) * 0x9e3779b97f4a7c15; }

  void Add(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::Storage& storage = impl.unsafe_storage();
    // A fake tensor claims a device, and its storage is on none.
    const c10::Device device = storage ? storage.device() : c10::Device(c10::kCPU);
    traced_ |= device.is_meta();
    has_autograd_ |= impl.autograd_meta() != nullptr;
    const bool concrete = !impl.has_symbolic_sizes_strides();
    elements_ +=
        storage && concrete ? std::min(impl.numel(), kTinyElements + 1) : kTinyElements + 1;
    if (!concrete) return;
    const c10::IntArrayRef sizes = impl.sizes_default();
    const c10::IntArrayRef strides = impl.strides_default();
    Mix(static_cast<uint64_t>(impl.dtype().toScalarType()) | sizes.size() << 8 |
        static_cast<uint64_t>(device.index()) << 24);
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      Mix(sizes[dim] ^ std::rotl<uint64_t>(strides[dim], 32));
    if (impl.is_wrapped_number()) [[unlikely]] {
      AddNumber(impl);
    }
  }

  [[gnu::noinline]] void AddNumber(const c10::TensorImpl& impl) {
    if (!impl.has_storage() || impl.key_set().has(c10::DispatchKey::Python) || !impl.is_cpu())
      return;
    uint64_t words[2] = {};
    std::memcpy(words, impl.data(), std::min(impl.itemsize(), sizeof(words)));
    Mix(words[0] ^ std::rotl(words[1], 1));
  }

  [[gnu::noinline]] void AddOther(const c10::IValue& value) {
    if (value.isInt()) return Mix(value.toInt());
    if (value.isNone()) return Mix(0xa1ULL << 56);
    if (value.isBool()) return Mix(0xb2ULL << 56 | (value.toBool() ? 1 : 0));
    if (value.isDouble()) return Mix(~std::bit_cast<uint64_t>(value.toDouble()) ^ 1ULL << 40);
    if (value.isList()) {
      Mix(0xc3ULL << 56 | value.toListRef().size());
      for (const c10::IValue& item : value.toListRef())
        item.isTensor() ? Add(item.toTensor()) : AddOther(item);
    } else {
      Mix(value.isString() || value.isDevice() || value.isComplexDouble() ? c10::IValue::hash(value)
                                                                          : 0);
    }
  }

  uint64_t hash_ = 1;
  int64_t elements_ = 0;
  bool traced_ = false;
  bool has_autograd_ = false;
};

// One call of an op, whose arguments are on the stack until it has run.
class InterceptedCall : private gw_interception {
 public:
  InterceptedCall(Interception& interception, const Interception::Op& known, c10::DispatchKey key,
                  const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : gw_interception{.op = known.bound, .original = Original, .show = Show},
        interception_(interception),
        known_(known),
        key_(key),
        op_(op),
        keys_(keys),
        stack_(stack) {}

  // Replaces the arguments with the results.
  void Run() {
    if (key_ == c10::DispatchKey::PrivateUse1) [[unlikely]] {
      on_device_ = DeviceOfCall(arguments());
      device = ToDlpack(*on_device_);
    }
    if (keys_.has(c10::DispatchKey::Python) &&
        c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) {
      return RunOriginal();
    }
    const Survey survey(arguments());
    if (survey.traced()) return RunOriginal();
    signature_hash = survey.hash();
    tiny = survey.tiny() ? 1 : 0;
    gw_interceptor& runtime = interception_.runtime();
    const bool crosses = runtime.needs_arguments(&runtime, known_.bound) != 0 &&
                         CanCross(op_.schema(), arguments()) &&
                         (!on_device_ || MayGoToKernel(*known_.digest, arguments(), *on_device_));
    crosses ? Cross(survey) : Issue();
  }

 private:
  c10::ArrayRef<c10::IValue> arguments() const {
    return torch::jit::last(stack_, op_.schema().arguments().size());
  }

  // An ATen kernel is one op. The ATen ops that any other kernel calls come back to the bridge.
  void RunOriginal() const {
    if (on_device_) return RunOnHost(op_, known_, *on_device_, stack_);
    if (known_.is_aten) return RunBelow(op_, keys_, &stack_);
    const auto restore =
        c10::make_scope_exit([inside = std::exchange(thread_interception, &interception_)] {
          thread_interception = inside;
        });
    op_.redispatchBoxed(keys_ & Below(key_), &stack_);
  }

  [[gnu::noinline]] void RunGuardedOriginal() const {
    const Guard& guard = known_.guard;
    if (guard.before != nullptr) {
      const OwnCalls own_calls;
      guard.before(op_.schema(), arguments().vec());
    }
    RunOriginal();
    const OwnCalls own_calls;
    if (guard.after != nullptr) guard.after(stack_.back().toTensor());
  }

  // Programs catch an exception by class, which a code would lose. So it is kept, for Issue.
  template <typename Body>
  static gw_code Catching(gw_interception* call, gw_error* error, Body body) {
    auto& self = *static_cast<InterceptedCall*>(call);
    try {
      body(self);
      return GW_OK;
    } catch (const std::exception& exception) {
      self.thrown_ = std::current_exception();
      error->set(error, exception.what());
      return GW_UNKNOWN;
    }
  }

  static gw_code Original(gw_interception* call, gw_error* error) {
    return Catching(call, error, [](InterceptedCall& self) {
      if (self.autograd_) c10::AutogradState::set_tls_state(*self.autograd_);
      const Guard& guard = self.known_.guard;
      const bool guarded = (guard.before != nullptr || guard.after != nullptr) && !self.on_device_;
      guarded ? self.RunGuardedOriginal() : self.RunOriginal();
      self.has_run_ = true;
    });
  }

  static gw_code Show(gw_interception* call, gw_shown_values* shown, gw_error* error) {
    auto& self = *static_cast<InterceptedCall*>(call);
    return Guarded(error, [&] {
      const auto& parameters =
          self.has_run_ ? self.op_.schema().returns() : self.op_.schema().arguments();
      self.shown_ = std::make_unique<ShownValues>(parameters,
                                                  torch::jit::last(self.stack_, parameters.size()));
      *shown = self.shown_->get();
    });
  }

  void Issue() {
    Failure failure;
    const gw_code code = interception_.runtime().run(&interception_.runtime(), this, &failure);
    if (thrown_) std::rethrow_exception(thrown_);
    failure.ThrowIf(code);
  }

  // Offers the call to its native kernel.
  [[gnu::noinline]] void Cross(const Survey& survey) {
    if (!on_device_) device = ToDlpack(ChooseGpu(op_.schema(), stack_).value_or(c10::kCPU));
    const auto restore = c10::make_scope_exit([this, outer = thread_interception] {
      thread_interception = outer;
      if (autograd_) c10::AutogradState::set_tls_state(*autograd_);
    });
    thread_interception = nullptr;
    // Autograd has seen this op, and is not to mind what its kernel does with the tensors.
    if (survey.has_autograd()) {
      c10::AutogradState& state = c10::AutogradState::get_tls_state();
      autograd_ = state;
      state.set_grad_mode(false);
      state.set_fw_grad_mode(false);
    }
    const ShownValues converted(op_.schema().arguments(), arguments(), &interception_.runtime());
    args = converted.get();
    const std::vector<c10::Argument>& returns = op_.schema().returns();
    for (size_t i = 0; i < std::min<size_t>(returns.size(), 64); ++i) {
      if (WrittenAndReturned(op_.schema(), returns[i])) known_results |= uint64_t{1} << i;
    }
    results = [](gw_interception* call, const gw_value* values, size_t count,
                 gw_call_memory* memory, int wrappers, gw_error* error) {
      return Catching(call, error, [&](InterceptedCall& self) {
        self.PutOnStack({values, count}, memory, wrappers != 0);
      });
    };
    Issue();
  }

  void PutOnStack(std::span<const gw_value> values, gw_call_memory* memory, bool wrappers) const {
    const c10::FunctionSchema& schema = op_.schema();
    const c10::ArrayRef<c10::IValue> given = arguments();
    c10::SmallVector<c10::IValue, 4> made;
    for (size_t i = 0; i < values.size(); ++i) {
      const c10::Argument& result = schema.returns()[i];
      const std::optional<size_t> written = WrittenAndReturned(schema, result);
      made.push_back(written ? given[*written]
                             : FromResult(values[i], result.real_type(), interception_.runtime(),
                                          memory, wrappers));
    }
    torch::jit::drop(stack_, given.size());
    for (c10::IValue& result : made) stack_.push_back(std::move(result));
  }

  Interception& interception_;
  const Interception::Op& known_;
  const c10::DispatchKey key_;
  const c10::OperatorHandle& op_;
  const c10::DispatchKeySet keys_;
  c10::Stack& stack_;
  std::optional<c10::Device> on_device_;  // if it has come to the device's own key
  bool has_run_ = false;
  std::optional<c10::AutogradState> autograd_;  // as it was, while a native kernel has the call
  std::unique_ptr<ShownValues> shown_;
  std::exception_ptr thrown_;
};

// Whether an op outside aten:: has no kernel to count. It may only call others, or mark the
// profiler's ranges, as optimisers and data loaders do.
bool IsOnlyAWrapper(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("profiler::") ||
         (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
          !op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
}

}  // namespace

void Intercept(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               c10::Stack* stack) {
  Interception* const interception = thread_interception;
  // The device's own runtime is about to see it.
  const bool on_device =
      keys.has_backend(c10::BackendComponent::PrivateUse1Bit) && own_device != nullptr;
  if (interception == nullptr || on_device) return RunBelow(op, keys, stack);
  const bool is_aten = op.schema().name().starts_with("aten::");
  const Interception::Op* known =
      is_aten || !IsOnlyAWrapper(op) ? &interception->Find(op) : nullptr;
  if (known == nullptr || known->bound == nullptr)
    return op.redispatchBoxed(keys & Below(key), stack);
  InterceptedCall(*interception, *known, key, op, keys, *stack).Run();
}

void InterceptOnDevice(Interception& interception, const c10::OperatorHandle& op,
                       c10::DispatchKeySet keys, c10::Stack* stack) {
  const Interception::Op& known = interception.Find(op);
  TORCH_CHECK(known.digest != nullptr, op.operator_name(),
              " is made of other ops, and has no kernel");
  const MirrorLock lock(*known.digest, torch::jit::last(*stack, op.schema().arguments().size()));
  InterceptedCall(interception, known, c10::DispatchKey::PrivateUse1, op, keys, *stack).Run();
}

}  // namespace gangway::pytorch
