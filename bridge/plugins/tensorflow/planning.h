// What Gangway asks about a call before it runs: which arguments it writes, and where it can run.
// plugin_abi.h gives the contracts, under `effects` and `place`.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_PLANNING_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_PLANNING_H_

#include <cstdint>
#include <span>

#include "catalog.h"

namespace gangway::tf {

void Effects(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags);
void Place(Catalog& catalog, const Op& op, const gw_call& call, std::span<uint8_t> flags);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_PLANNING_H_
