// The commonest work, done in few instructions: a pure fallback op on plain host tensors, and
// reading its result. Each function either gives the general path's results, or returns false
// having changed nothing that shows.
//
// They exist because a small op's time goes mostly in fetching code. See docs/performance.md.
#ifndef GANGWAY_BRIDGE_SRC_SHORTCUTS_H_
#define GANGWAY_BRIDGE_SRC_SHORTCUTS_H_

#include <optional>

#include "invocation.h"

namespace gangway::internal {

enum class Patience : uint8_t { kOnlyIfQuick, kAny };

// Invocation::Run, or RunIfQuick. `values` is empty to begin with.
bool TryPlainFallback(Core& core, const Call& call, Patience patience,
                      absl::StatusOr<Values>& values);

// Runtime::Get of a legacy tensor as dense_host, with default options. Gives the handle's value,
// whose memory is the result.
bool TryPlainView(Core& core, const TensorHandle& handle, std::optional<AnyTensor>& value);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SHORTCUTS_H_
