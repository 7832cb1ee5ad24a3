#include "gangway/torch_dispatch.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <exception>
#include <optional>
#include <utility>

#include "bridge/plugins/torch/own_calls.h"
#include "bridge/plugins/torch/schema.h"
#include "bridge/plugins/torch/types.h"
#include "gpu_call.h"
#include "interception.h"
#include "keys.h"
#include "values.h"

namespace gangway {
namespace pytorch {
namespace {

using c10::DispatchKey;

// Null while a native kernel runs, and on a thread that PyTorch has copied the key to.
thread_local Interception* thread_interception = nullptr;

// One call of an op, whose arguments are on the stack until it has run.
class InterceptedCall : private gw_interception {
 public:
  InterceptedCall(Interception& interception, const Interception::Op& known, DispatchKey key,
                  const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : gw_interception{.op = known.bound, .original = Original},
        interception_(interception),
        known_(known),
        key_(key),
        op_(op),
        keys_(keys),
        stack_(stack) {}

  // Replaces the arguments with the results.
  void Run() {
    if (!Survey()) return RunOriginal();
    const bool crosses = interception_.runtime().needs_arguments(known_.bound) != 0 &&
                         CanCross(op_.schema(), arguments());
    crosses ? Cross() : Issue();
  }

 private:
  c10::ArrayRef<c10::IValue> arguments() const {
    return torch::jit::last(stack_, op_.schema().arguments().size());
  }

  // Looks at each tensor. False if PyTorch is only tracing the op, as torch.export and torch.cond
  // do.
  bool Survey() {
    constexpr int64_t kTinyElements = 256;
    if (keys_.has(DispatchKey::Python) &&
        c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) {
      return false;
    }
    bool traced = false;
    int64_t elements = 0;
    const auto look = [&](const c10::IValue& value, size_t position) {
      if (!value.isTensor()) return;
      const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
      // A fake tensor claims a device, and its storage is on none.
      traced |= tensor.unsafe_storage() && tensor.unsafe_storage().device().is_meta();
      if (tensor.autograd_meta() != nullptr) RefuseAutograd(tensor, position);
      const bool dense = tensor.unsafe_storage() && !tensor.has_symbolic_sizes_strides();
      elements += dense ? std::min(tensor.numel(), kTinyElements + 1) : kTinyElements + 1;
    };
    const c10::ArrayRef<c10::IValue> given = arguments();
    for (size_t i = 0; i < given.size(); ++i) {
      for (const c10::IValue& item : given[i].isList() ? given[i].toListRef() : given.slice(i, 1))
        look(item, i);
    }
    if (traced) return false;
    TORCH_CHECK(!needs_grad_, op_.schema().operator_name(), ": argument '",
                op_.schema().arguments()[*needs_grad_].name(),
                "' requires grad, but autograd does not cross the bridge. Detach it, or run under"
                " torch.no_grad() or inference mode.");
    tiny = elements != 0 && elements <= kTinyElements ? 1 : 0;
    return true;
  }

  // Detaching is the remedy. The ATen ops inside any other op answer for themselves.
  void RefuseAutograd(const c10::TensorImpl& tensor, size_t position) {
    if (!needs_grad_ && known_.is_aten && !known_.detaches && c10::GradMode::is_enabled() &&
        tensor.requires_grad()) {
      needs_grad_ = position;
    }
  }

  // An ATen kernel is one op. The ATen ops that any other kernel calls come back to the bridge.
  void RunOriginal() const {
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
      const Guard& guard = self.known_.guard;
      const bool guarded = guard.before != nullptr || guard.after != nullptr;
      guarded ? self.RunGuardedOriginal() : self.RunOriginal();
    });
  }

  void Issue() {
    Failure failure;
    const gw_code code = interception_.runtime().run(&interception_.runtime(), this, &failure);
    if (thrown_) std::rethrow_exception(thrown_);
    failure.ThrowIf(code);
  }

  // Offers the call to its native kernel.
  [[gnu::noinline]] void Cross() {
    device = ToDlpack(ChooseGpu(op_.schema(), stack_).value_or(c10::kCPU));
    const auto restore = c10::make_scope_exit([this] { thread_interception = &interception_; });
    thread_interception = nullptr;
    const Arguments converted(interception_.runtime(), op_.schema(), arguments());
    converted.PutIn(*this);
    const std::vector<c10::Argument>& returns = op_.schema().returns();
    for (size_t i = 0; i < std::min<size_t>(returns.size(), 64); ++i) {
      if (WrittenAndReturned(op_.schema(), returns[i])) known_results |= uint64_t{1} << i;
    }
    results = [](gw_interception* call, const gw_value* values, size_t count,
                 gw_call_memory* memory, gw_error* error) {
      return Catching(call, error,
                      [&](InterceptedCall& self) { self.PutOnStack({values, count}, memory); });
    };
    Issue();
  }

  void PutOnStack(std::span<const gw_value> values, gw_call_memory* memory) const {
    const c10::FunctionSchema& schema = op_.schema();
    const c10::ArrayRef<c10::IValue> given = arguments();
    TORCH_CHECK(values.size() == schema.returns().size(), schema.operator_name(), " has ",
                schema.returns().size(), " results, but its native kernel returned ",
                values.size());
    c10::SmallVector<c10::IValue, 4> made;
    for (size_t i = 0; i < values.size(); ++i) {
      const c10::Argument& result = schema.returns()[i];
      const std::optional<size_t> written = WrittenAndReturned(schema, result);
      made.push_back(
          written ? given[*written]
                  : FromResult(values[i], result.real_type(), interception_.runtime(), memory));
    }
    torch::jit::drop(stack_, given.size());
    for (c10::IValue& result : made) stack_.push_back(std::move(result));
  }

  Interception& interception_;
  const Interception::Op& known_;
  const DispatchKey key_;
  const c10::OperatorHandle& op_;
  const c10::DispatchKeySet keys_;
  c10::Stack& stack_;
  std::optional<size_t> needs_grad_;  // the first argument that does
  std::exception_ptr thrown_;
};

// Whether an op outside aten:: has no kernel to count. It may only call others, or mark the
// profiler's ranges, as optimisers and data loaders do.
bool IsOnlyAWrapper(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("profiler::") ||
         (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
          !op.hasKernelForDispatchKey(DispatchKey::CPU));
}

void Intercept(DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               c10::Stack* stack) {
  Interception* const interception = thread_interception;
  if (interception == nullptr) return RunBelow(op, keys, stack);
  const bool is_aten = op.schema().name().starts_with("aten::");
  const Interception::Op* known =
      is_aten || !IsOnlyAWrapper(op) ? &interception->Find(op) : nullptr;
  if (known == nullptr || known->bound == nullptr)
    return op.redispatchBoxed(keys & Below(key), stack);
  InterceptedCall(*interception, *known, key, op, keys, *stack).Run();
}

DispatchKey ThreadKey() {
  static const DispatchKey kThreadKey = RouteTo(&Intercept);
  return kThreadKey;
}

Interception* InterceptThisThread(Interception* interception) {
  c10::impl::tls_set_dispatch_key_included(ThreadKey(), interception != nullptr);
  return std::exchange(thread_interception, interception);
}

}  // namespace
}  // namespace pytorch

TorchDispatch::TorchDispatch(gw_interceptor* interceptor)
    : interception_(std::make_shared<pytorch::Interception>(interceptor)) {
  pytorch::ThreadKey();
}

TorchDispatch::Scope::Scope(const TorchDispatch* dispatch)
    : own_(dispatch != nullptr ? dispatch->interception_ : nullptr),
      outer_(pytorch::InterceptThisThread(own_.get())) {}

TorchDispatch::Scope::~Scope() { pytorch::InterceptThisThread(outer_); }

std::string_view TorchDispatch::KeyName() { return toString(pytorch::ThreadKey()); }

}  // namespace gangway
