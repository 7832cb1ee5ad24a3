// Up to PyTorch 2.11 the low key is free: it gets a fallback, and a thread switches it on. Later
// versions have a fallback there for their own fake tensors, and no other free key that low. A
// thread then switches on a key above autograd, which adds the low one to each call as it goes by.
#include "keys.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <utility>

#include "bridge/plugins/torch/own_calls.h"

namespace gangway::pytorch {
namespace {

using c10::DispatchKey;

// Never destroyed: other threads may run ops while the process exits.
struct Routing {
  KernelAtKey* kernel;
  std::vector<c10::RegistrationHandleRAII> registrations;
  // For each op with a kernel of ours at the low key, what PyTorch would run there. Empty if that
  // key is free.
  ska::flat_hash_map<c10::OperatorHandle, std::shared_ptr<c10::SafeKernelFunction>> displaced;
};
Routing* routing = nullptr;

thread_local bool added_key = false;  // to the call that is on its way down

void AtHighKey(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (routing->displaced.count(op) == 0) return routing->kernel(kHighKey, op, keys, stack);
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(added_key, !keys.has(kLowKey))] { added_key = outer; });
  op.redispatchBoxed(keys.add(kLowKey) & Below(kHighKey), stack);
}

void AtLowKey(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (routing->displaced.empty() || added_key) return routing->kernel(kLowKey, op, keys, stack);
  routing->displaced.at(op)->callBoxed(op, keys, stack);
}

}  // namespace

void RunBelow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const OwnCalls once;
  op.redispatchBoxed(keys & Below(keys.has(kHighKey) ? kHighKey : kLowKey), stack);
}

DispatchKey RouteTo(KernelAtKey* kernel) {
  constexpr char kWho[] = "gangway";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto at_low_key = c10::KernelFunction::makeFromBoxedFunction<&AtLowKey>();
  routing = new Routing{kernel};
  if (!dispatcher.hasBackendFallbackForDispatchKey(kLowKey)) {
    routing->registrations.push_back(dispatcher.registerFallback(kLowKey, at_low_key, kWho));
    return kLowKey;
  }
  routing->registrations.push_back(dispatcher.registerFallback(
      kHighKey, c10::KernelFunction::makeFromBoxedFunction<&AtHighKey>(), kWho));
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    routing->displaced.emplace(*op, std::make_shared<c10::SafeKernelFunction>(
                                        op->getComputedKernelForDispatchKey(kLowKey)));
  }
  for (const auto& [op, theirs] : routing->displaced) {
    routing->registrations.push_back(dispatcher.registerImpl(
        op.operator_name(), kLowKey, at_low_key, std::nullopt, nullptr, kWho));
  }
  return kHighKey;
}

}  // namespace gangway::pytorch
