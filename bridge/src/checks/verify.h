// The handler that runs the legacy op beside a native kernel. See RuntimeOptions::verify.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_VERIFY_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_VERIFY_H_

#include "bridge/src/handlers/handler.h"

namespace gangway::internal {

// Takes the place of WithKernel. `reference` runs the legacy op, whatever the policy lists.
Handler::Pointer Verified(const NativeKernel& kernel, Handler::Pointer reference,
                          const Handler::Pointer& next);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_VERIFY_H_
