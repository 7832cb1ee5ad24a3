// Keeps ops from running in a framework whose globals `exit` is destroying.
#ifndef GANGWAY_BRIDGE_SRC_EXIT_H_
#define GANGWAY_BRIDGE_SRC_EXIT_H_

#include <memory>

#include "job.h"

namespace gangway::internal {

// On the main thread, arranges for its `exit` to begin by draining the scheduler, if that still
// exists. On another thread it does nothing.
void DrainAtExit(std::weak_ptr<Scheduler> scheduler);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_EXIT_H_
