// Up to PyTorch 2.11 kKey is free: it gets a fallback, and a thread switches it on. Later versions
// have a fallback there for their own fake tensors, and no other free key that low. A thread then
// switches on a key above autograd, which adds kKey to each call as it goes by.
#include "keys.h"

#include <unordered_map>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace gangway::python {
namespace {

using c10::DispatchKey;
using BoxedFunction = c10::KernelFunction::BoxedKernelFunction_withDispatchKeys;

constexpr DispatchKey kHighKey = DispatchKey::DeferredInit;

// Never destroyed: other threads may run ops while the process exits.
struct Routing {
  BoxedFunction* kernel;
  KernelAtKey* for_others;
  std::vector<c10::RegistrationHandleRAII> registrations;
  // For each op with a kernel of ours at kKey, what PyTorch would run there. Empty if kKey is free.
  std::unordered_map<c10::OperatorHandle, c10::SafeKernelFunction> displaced;
};
Routing* routing = nullptr;

thread_local bool added_key = false;  // to the call that is on its way down
thread_local std::exception_ptr thrown;

void AtHighKey(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const bool own_call = c10::impl::tls_is_dispatch_key_excluded(kKey);
  const bool add = !own_call && !keys.has(kKey) && routing->displaced.contains(op);
  const absl::Cleanup restore = [outer = std::exchange(added_key, add)] { added_key = outer; };
  if (!own_call && !routing->displaced.empty() && !routing->displaced.contains(op))
    return routing->for_others(kHighKey, op, keys, stack);
  if (!own_call) return op.redispatchBoxed((add ? keys.add(kKey) : keys) & Below(kHighKey), stack);
  try {
    RunBelow(kHighKey, op, keys, stack);
  } catch (...) {
    thrown = std::current_exception();
    throw;
  }
}

void AtKey(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (added_key || routing->displaced.empty()) return routing->kernel(op, keys, stack);
  routing->displaced.at(op).callBoxed(op, keys, stack);
}

}  // namespace

void RunBelow(DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(key);
  op.redispatchBoxed(keys & Below(key), stack);
}

DispatchKey RouteTo(BoxedFunction* kernel, KernelAtKey* for_others) {
  constexpr char kWho[] = "gangway.torch";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto at_key = c10::KernelFunction::makeFromBoxedFunction<&AtKey>();
  routing = new Routing{kernel, for_others};
  routing->registrations.push_back(dispatcher.registerFallback(
      kHighKey, c10::KernelFunction::makeFromBoxedFunction<&AtHighKey>(), kWho));
  if (!dispatcher.hasBackendFallbackForDispatchKey(kKey)) {
    routing->registrations.push_back(dispatcher.registerFallback(kKey, at_key, kWho));
    return kKey;
  }
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    routing->displaced.emplace(*op, op->getComputedKernelForDispatchKey(kKey));
  }
  for (const auto& [op, theirs] : routing->displaced) {
    routing->registrations.push_back(
        dispatcher.registerImpl(op.operator_name(), kKey, at_key, std::nullopt, nullptr, kWho));
  }
  return kHighKey;
}

ExceptionWatch::ExceptionWatch() : watching_(kHighKey) { thrown = nullptr; }
ExceptionWatch::~ExceptionWatch() { thrown = nullptr; }

void ExceptionWatch::RethrowIfAny() const {
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace gangway::python
