// Keeps an op that is in the bridge from crossing it again.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace gangway::pytorch {

// The dispatch keys by which TorchDispatch sends a thread's ops to the bridge.
inline constexpr c10::DispatchKey kLowKey = c10::DispatchKey::Fake;
inline constexpr c10::DispatchKey kHighKey = c10::DispatchKey::DeferredInit;
inline constexpr c10::DispatchKeySet kOwnKeys = c10::DispatchKeySet({kLowKey, kHighKey});

// While it lives, this thread's ATen calls are Gangway's own.
class OwnCalls {
 public:
  OwnCalls() : guard_(kOwnKeys) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_
