// Runs an op or a function.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_

#include "absl/status/status.h"
#include "catalog.h"

namespace gangway::tf {

// Gives `sink` one value per output of the op's definition. A call with a resource input runs on
// that resource's device. On a GPU it returns once the work is queued.
absl::Status Execute(Catalog& catalog, const Op& op, const gw_call& call, gw_result_sink& sink);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_EXECUTE_H_
