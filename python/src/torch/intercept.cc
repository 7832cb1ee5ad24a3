#include "intercept.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "../internals.h"
#include "absl/cleanup/cleanup.h"
#include "gangway/internal/front_end.h"
#include "keys.h"
#include "values.h"

namespace gangway::python {
namespace {

using c10::DispatchKey;

// Null while an op is in the bridge, and on a thread that PyTorch copied the key to.
thread_local Interception* thread_interception = nullptr;

std::string NameOf(const c10::FunctionSchema& schema) {
  const c10::OperatorName& name = schema.operator_name();
  return name.overload_name.empty() ? name.name : absl::StrCat(name.name, ".", name.overload_name);
}

// Whether the op is only a way to call others. Autograd expands such an op before it gets here,
// except in inference mode.
bool IsComposite(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU) && !keys.has(DispatchKey::Python);
}

// The argument that a result is, if the op writes it and returns it.
std::optional<size_t> WrittenArgument(const c10::FunctionSchema& schema,
                                      const c10::Argument& result) {
  const c10::AliasInfo* alias = result.alias_info();
  if (alias == nullptr || !alias->isWrite()) return std::nullopt;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other != nullptr && other->beforeSets() == alias->beforeSets()) return i;
  }
  return std::nullopt;
}

// Waits until no pending op stands in the way, and answers signals as the runtime's wait would not.
void WaitForTurn(const TensorHandle& tensor, bool written) {
  constexpr std::chrono::microseconds kLongestPause(2000);
  for (std::chrono::microseconds pause(10); !(written ? IsIdle(tensor) : tensor.IsReady());
       pause = std::min(pause * 5 / 4, kLongestPause)) {
    std::this_thread::sleep_for(pause);
    if (pause < kLongestPause) continue;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) continue;
    python_error raised;
    raised.persist();
    throw std::move(raised);
  }
}

// Replaces the op's arguments on the stack with its results.
void Cross(Interception& interception, const c10::FunctionSchema& schema, c10::Stack& stack,
           const CallOptions& options) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, schema.arguments().size());
  // Detaching is the remedy for a tensor that requires grad.
  std::optional<c10::NoGradGuard> detaching;
  if (schema.name() == "aten::detach") detaching.emplace();

  Crossing crossing(interception, schema, static_cast<TorchAllocator*>(options.allocator.get()));
  Values args;
  std::vector<Attr> attrs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    if (!parameter.kwarg_only()) {
      args.push_back(crossing.ToValue(arguments[i], parameter));
    } else if (!IsDefault(arguments[i], parameter)) {  // A kernel may decline any keyword.
      attrs.push_back({parameter.name(), crossing.ToValue(arguments[i], parameter)});
    }
  }
  for (const auto& [tensor, written] : crossing.tensors()) WaitForTurn(tensor, written);
  const Values values = OrThrow(interception.runtime().ExecuteSync(NameOf(schema), args, attrs,
                                                                   options, Runtime::Location()));
  TORCH_CHECK(values.size() == schema.returns().size(), schema.operator_name(), " has ",
              schema.returns().size(), " results, but its native kernel returned ", values.size());

  c10::SmallVector<c10::IValue, 4> results;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& result = schema.returns()[i];
    const std::optional<size_t> written = WrittenArgument(schema, result);
    results.push_back(written ? arguments[*written]
                              : crossing.FromValue(values[i], result.real_type()));
  }
  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

void Cross(Interception& interception, const c10::FunctionSchema& schema, c10::Stack& stack) {
  const std::optional<c10::Device> gpu = ChooseGpu(schema, stack);
  if (!gpu) return Cross(interception, schema, stack, {.intercepted = true});
  CallOptions options = InterceptedOn(interception, *gpu);
  options.device = options.stream->device();
  options.allocator = MakeRef<TorchAllocator>(interception, *gpu);
  // All that the call holds is dropped in here too, which gives it back to PyTorch at once.
  ThrowIfError(internal::Annotate(options.stream->Run([&] {
    Cross(interception, schema, stack, options);
    return absl::OkStatus();
  }),
                                  schema.name()));
}

// Throws if Python's filters make the warning an error. TORCH_WARN would say so only after the op,
// and for a call through torch.ops not at all.
void Warn(const std::string& message) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool allowed = PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) == 0;
  if (!allowed) PyErr_Clear();
  PyGILState_Release(gil);
  TORCH_CHECK(allowed, "a warnings filter forbids this: ", message);
}

// Whether it only marks the profiler's ranges, as optimisers and data loaders do.
bool IsBookkeeping(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("profiler::");
}

// Whether PyTorch is only tracing the op, as torch.export, torch.compile and torch.cond do.
bool IsTraced(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) {
  if (keys.has(DispatchKey::Python) &&
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE))
    return true;
  // A fake tensor claims a device, and its storage is on none.
  return std::ranges::any_of(arguments, [](const c10::IValue& argument) {
    if (!argument.isTensor()) return false;
    const at::Tensor& tensor = argument.toTensor();
    return tensor.defined() && tensor.has_storage() && tensor.storage().device().is_meta();
  });
}

// For an op that runs in PyTorch, and whose own ATen ops come back to the bridge. One that is
// more than those, such as an extension's kernel, is a fallback too.
void Expand(DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
            c10::Stack* stack) {
  const auto run = [&] { op.redispatchBoxed(keys & Below(key), stack); };
  const c10::FunctionSchema& schema = op.schema();
  if (thread_interception == nullptr || IsComposite(op, keys) || IsBookkeeping(schema) ||
      IsTraced(keys, torch::jit::last(*stack, schema.arguments().size()))) {
    return run();
  }
  ThrowIfError(FrontEnd(thread_interception->runtime()).RunAsFallback(NameOf(schema), run));
}

void Intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Interception* const interception = thread_interception;
  if (interception == nullptr) return RunBelow(kKey, op, keys, stack);
  const c10::FunctionSchema& schema = op.schema();
  if (IsComposite(op, keys) || !schema.name().starts_with("aten::"))
    return Expand(kKey, op, keys, stack);

  // PyTorch holds the GIL for some ops. This one may wait for another whose worker needs it.
  PyThreadState* const holder = PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  const absl::Cleanup take_gil = [holder] {
    if (holder != nullptr) PyEval_RestoreThread(holder);
  };

  const size_t count = schema.arguments().size();
  if (IsTraced(keys, torch::jit::last(*stack, count))) return RunBelow(kKey, op, keys, stack);
  const auto run_directly = [&] {
    ThrowIfError(FrontEnd(interception->runtime()).RunAsFallback(NameOf(schema), [&] {
      RunBelow(kKey, op, keys, stack);
    }));
  };
  // It changes what kind of storage its argument has, which is between PyTorch and its user.
  if (schema.name() == "aten::_lazy_clone") return run_directly();
  for (size_t i = 0; i < count; ++i) {
    const char* obstacle = Obstacle(torch::jit::peek(*stack, i, count), schema.arguments()[i]);
    if (obstacle == nullptr) continue;
    Warn(c10::str(schema.operator_name(), " falls back with no native kernel asked: argument '",
                  schema.arguments()[i].name(), "' is ", obstacle,
                  ", which cannot cross the bridge."));
    return run_directly();
  }

  thread_interception = nullptr;
  const absl::Cleanup restore = [interception] { thread_interception = interception; };
  const ExceptionWatch watch;
  try {
    Cross(*interception, schema, *stack);
  } catch (...) {
    watch.RethrowIfAny();
    throw;
  }
}

}  // namespace

c10::DispatchKey RegisterInterception() {
  static const DispatchKey kThreadKey = RouteTo(&Intercept, &Expand);
  return kThreadKey;
}

void InterceptThisThread(Interception* interception) {
  thread_interception = interception;
  c10::impl::tls_set_dispatch_key_included(RegisterInterception(), interception != nullptr);
}

}  // namespace gangway::python
