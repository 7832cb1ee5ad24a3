// Keeps an op that is in the bridge from crossing it again.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace gangway::pytorch {

// The dispatch keys by which TorchDispatch sends a thread's ops to the bridge.
inline constexpr c10::DispatchKey kLowKey = c10::DispatchKey::Fake;
inline constexpr c10::DispatchKey kHighKey = c10::DispatchKey::DeferredInit;

// While it lives, this thread's ATen calls are Gangway's own.
class OwnCalls {
 public:
  // `also` are other keys to leave out.
  explicit OwnCalls(c10::DispatchKeySet also = {}) : guard_(also | kKeys) {}

 private:
  static constexpr c10::DispatchKeySet kKeys = c10::DispatchKeySet({kLowKey, kHighKey});

  c10::impl::ExcludeDispatchKeyGuard guard_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_OWN_CALLS_H_
