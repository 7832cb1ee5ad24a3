// Holds the tensors that a user's kernel returns to what the legacy op's would be.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_KERNEL_RESULTS_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_KERNEL_RESULTS_H_

#include "invocation.h"

namespace gangway::internal {

// Fails for a result that should be a written argument and is not. Copies one that a later write
// would change by surprise: a broadcast that is no view, or an immutable value over writable
// memory. The results have their values, and fit the call's schema.
absl::Status ConformResults(Invocation& invocation, Values& results);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_KERNEL_RESULTS_H_
