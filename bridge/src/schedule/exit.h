// Keeps `exit` from dropping ops, or destroying their frameworks' globals under them.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_EXIT_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_EXIT_H_

#include <memory>
#include <string_view>

#include "scheduler.h"

namespace gangway::internal {

// Has `exit` begin by draining the scheduler, if that still exists.
void DrainAtExit(std::weak_ptr<Scheduler> scheduler);
// Call it when a plugin has loaded, whose globals the draining must come before.
void DrainBeforeGlobalsOf(std::string_view plugin);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_EXIT_H_
