// The commonest work on plain host tensors, done in few instructions. Each function either gives
// the general path's results, or gives up having changed nothing that shows.
//
// They exist because a small op's time goes mostly in fetching code. See docs/performance.md.
#ifndef GANGWAY_BRIDGE_SRC_SHORTCUTS_SHORTCUTS_H_
#define GANGWAY_BRIDGE_SRC_SHORTCUTS_SHORTCUTS_H_

#include "bridge/src/invocation.h"

namespace gangway::internal {

enum class Patience : uint8_t { kOnlyIfQuick, kAny };

// These are Invocation::Run, or RunIfQuick, for an op that writes nothing. `values` is empty to
// begin with.
bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                      absl::StatusOr<Values>& values);
bool TryPlainNative(Core& core, const Call& call, Values& values);

inline bool TryShortcut(Core& core, const Call& call, Patience patience,
                        absl::StatusOr<Values>& values) {
  if (!call.effects.empty() || call.options->device || !call.attrs.empty()) return false;
  return call.kernels[0] != nullptr ? TryPlainNative(core, call, *values)
                                    : TryPlainFallback(core, call, patience, values);
}

// Runtime::Get of a host tensor as a plugin's. Gives null, or the result.
Ref<TensorBox> TryPlainShare(Core& core, const DenseHostTensor& tensor, TensorType to,
                             const CallOptions& options);
Ref<TensorBox> TryPlainShare(Core& core, const TensorHandle& handle, TensorType to,
                             const CallOptions& options);
// Runtime::Get as dense_host. Gives null, or the handle's value, whose memory is the result.
Ref<TensorBox> TryPlainView(Core& core, const TensorHandle& handle, const CallOptions& options);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SHORTCUTS_SHORTCUTS_H_
