// Gets a thread's ATen ops to the bridge, at a dispatch key that is below autograd, autocast and
// view tracking. So those work as they always do, and the bridge sees an op as a backend would.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_KEYS_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_KEYS_H_

#include <ATen/core/dispatch/Dispatcher.h>

namespace gangway::pytorch {

constexpr c10::DispatchKeySet Below(c10::DispatchKey key) {
  return {c10::DispatchKeySet::FULL_AFTER, key};
}

// Goes on with an op that has come to the kernel, and keeps all that it calls from coming there.
void RunBelow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

// `key` is where the op is: the usual one, or for an op outside aten:: perhaps one above autograd.
using KernelAtKey = void(c10::DispatchKey key, const c10::OperatorHandle& op,
                         c10::DispatchKeySet keys, c10::Stack* stack);

// Gives `kernel` the ops of each thread that includes the returned key. Call it once.
c10::DispatchKey RouteTo(KernelAtKey* kernel);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_KEYS_H_
