#include "gangway/torch_dispatch.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "bridge/internal/front_end.h"
#include "bridge/plugins/torch/own_calls.h"
#include "bridge/plugins/torch/schema.h"
#include "keys.h"
#include "values.h"

namespace gangway {
namespace pytorch {
namespace {

using c10::DispatchKey;

// Null while a native kernel runs, and on a thread that PyTorch has copied the key to.
thread_local Interception* thread_interception = nullptr;

void ParallelFor(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body) {
  struct Loop {
    int64_t count;
    int64_t grain;
    decltype(body) run;
  } loop = {count, grain, body};
  const auto run_grains = [](int64_t first, int64_t last, void* context) {
    const Loop& whole = *static_cast<Loop*>(context);
    whole.run(first * whole.grain, std::min(last * whole.grain, whole.count));
  };
  torch_parallel_for(0, (count + grain - 1) / grain, 1, run_grains, &loop);
}

// One call of an op, whose arguments are on the stack until it has run.
class InterceptedCall {
 public:
  InterceptedCall(Interception& interception, const Interception::Op& known, DispatchKey key,
                  const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : interception_(interception),
        known_(known),
        key_(key),
        op_(op),
        keys_(keys),
        stack_(stack) {}

  // Replaces the arguments with the results.
  void Run() {
    if (!Survey()) return RunOriginal();
    if (!FrontEnd::NeedsArguments(*known_.bound) || !CanCross(op_.schema(), arguments()))
      return FallBack();
    const std::optional<c10::Device> gpu = ChooseGpu(op_.schema(), stack_);
    gpu ? CrossOn(*gpu) : Cross({.intercepted = true});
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
    tiny_ = elements != 0 && elements <= kTinyElements;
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
    const absl::Cleanup restore = [inside = std::exchange(thread_interception, &interception_)] {
      thread_interception = inside;
    };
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

  void FallBack() const { Issue(std::nullopt, {}, {.intercepted = true}); }

  // Gives a native kernel's results, or nothing if PyTorch's own has put its on the stack.
  std::optional<Values> Issue(std::optional<absl::Span<const Value>> args,
                              absl::Span<const Attr> attrs, const CallOptions& options) const {
    bool fell_back = false;
    std::exception_ptr thrown;  // Programs catch it by class, which a status would lose.
    const auto original = [&]() -> absl::Status {
      fell_back = true;
      try {
        const bool guarded = known_.guard.before != nullptr || known_.guard.after != nullptr;
        guarded ? RunGuardedOriginal() : RunOriginal();
        return absl::OkStatus();
      } catch (const std::exception& error) {
        thrown = std::current_exception();
        return absl::UnknownError(error.what());
      }
    };
    Values results;
    const absl::Status status = FrontEnd::Intercept(
        *known_.bound, {args, attrs, options, original, tiny_, &ParallelFor}, results);
    if (thrown) std::rethrow_exception(thrown);
    interception_.ThrowIfError(status);
    return fell_back ? std::nullopt : std::optional(std::move(results));
  }

  [[gnu::noinline]] void CrossOn(c10::Device gpu) const {
    CallOptions options = InterceptedOn(interception_, gpu);
    options.device = options.stream->device();
    options.allocator = MakeRef<TorchAllocator>(interception_, gpu);
    // All that the call holds is dropped in here too, which gives it back to PyTorch at once.
    const absl::Status entered = options.stream->Run([&] {
      Cross(options);
      return absl::OkStatus();
    });
    // A stream that is being captured takes PyTorch's own kernels, and no native one.
    if (absl::IsFailedPrecondition(entered)) return FallBack();
    interception_.ThrowIfError(internal::Annotate(entered, op_.schema().name()));
  }

  [[gnu::noinline]] void Cross(const CallOptions& options) const {
    const c10::FunctionSchema& schema = op_.schema();
    const c10::ArrayRef<c10::IValue> given = arguments();
    const absl::Cleanup restore = [this] { thread_interception = &interception_; };
    thread_interception = nullptr;
    const Crossing crossing(interception_, static_cast<TorchAllocator*>(options.allocator.get()));
    absl::InlinedVector<Value, 4> args;
    std::vector<Attr> attrs;
    for (size_t i = 0; i < given.size(); ++i) {
      const c10::Argument& parameter = schema.arguments()[i];
      if (!parameter.kwarg_only()) {
        args.push_back(crossing.ToValue(given[i], parameter));
      } else if (!IsDefault(given[i], parameter)) {  // A kernel may decline any keyword.
        attrs.push_back({parameter.name(), crossing.ToValue(given[i], parameter)});
      }
    }
    const std::optional<Values> values = Issue(args, attrs, options);
    if (!values) return;
    TORCH_CHECK(values->size() == schema.returns().size(), schema.operator_name(), " has ",
                schema.returns().size(), " results, but its native kernel returned ",
                values->size());
    c10::SmallVector<c10::IValue, 4> results;
    for (size_t i = 0; i < values->size(); ++i) {
      const c10::Argument& result = schema.returns()[i];
      const std::optional<size_t> written = WrittenAndReturned(schema, result);
      results.push_back(written ? given[*written]
                                : crossing.FromValue((*values)[i], result.real_type()));
    }
    torch::jit::drop(stack_, given.size());
    for (c10::IValue& result : results) stack_.push_back(std::move(result));
  }

  Interception& interception_;
  const Interception::Op& known_;
  const DispatchKey key_;
  const c10::OperatorHandle& op_;
  const c10::DispatchKeySet keys_;
  c10::Stack& stack_;
  std::optional<size_t> needs_grad_;  // the first argument that does
  bool tiny_ = false;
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
  if (known == nullptr || !known->bound) return op.redispatchBoxed(keys & Below(key), stack);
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

TorchDispatch::TorchDispatch(Runtime& runtime, std::function<std::string(std::string_view)> reword)
    : interception_(std::make_shared<pytorch::Interception>(runtime, std::move(reword))) {
  pytorch::ThreadKey();
}

TorchDispatch::Scope::Scope(const TorchDispatch* dispatch)
    : own_(dispatch != nullptr ? dispatch->interception_ : nullptr),
      outer_(pytorch::InterceptThisThread(own_.get())) {}

TorchDispatch::Scope::~Scope() { pytorch::InterceptThisThread(outer_); }

std::string_view TorchDispatch::KeyName() { return toString(pytorch::ThreadKey()); }

}  // namespace gangway
