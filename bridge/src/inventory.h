// What there is to load and to run: the plugins on disk, and a runtime's ops.
#ifndef GANGWAY_BRIDGE_SRC_INVENTORY_H_
#define GANGWAY_BRIDGE_SRC_INVENTORY_H_

#include <string>
#include <vector>

namespace gangway::internal {

// Where a plugin's name is looked up, in order.
std::vector<std::string> PluginFolders();

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_INVENTORY_H_
