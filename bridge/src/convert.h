// Conversions of handles, in order with the ops.
#ifndef GANGWAY_BRIDGE_SRC_CONVERT_H_
#define GANGWAY_BRIDGE_SRC_CONVERT_H_

#include "core.h"

namespace gangway::internal {

// Router::Convert, for a tensor that may come from another runtime's instance of a plugin.
Async<Router::Converted> Convert(Core& core, AnyTensor tensor, const Router::Request& request,
                                 const CallOptions& options);

// The same, for a caller who waits for it on this thread.
absl::StatusOr<Router::Converted> ConvertNow(Core& core, AnyTensor tensor, Router::Request request,
                                             const CallOptions& options);

// Waits until `access` to the handle is in order, and calls `use` with its value on this thread.
absl::Status WithTensor(Core& core, const TensorHandle& handle, Access access,
                        absl::FunctionRef<absl::Status(AnyTensor)> use);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CONVERT_H_
