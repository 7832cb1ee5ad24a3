// Sends one of a thread's ATen calls through its runtime.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTED_CALL_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTED_CALL_H_

#include "interception.h"

namespace gangway::pytorch {

// Null while a native kernel runs, and on a thread that PyTorch has copied the key to.
inline thread_local constinit Interception* thread_interception = nullptr;

// A KernelAtKey.
void Intercept(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               c10::Stack* stack);
// For an op that has come to the device's own key.
void InterceptOnDevice(Interception& interception, const c10::OperatorHandle& op,
                       c10::DispatchKeySet keys, c10::Stack* stack);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTED_CALL_H_
