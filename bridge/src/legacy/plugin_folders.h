// The plugins on disk.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_FOLDERS_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_FOLDERS_H_

#include <string>
#include <vector>

namespace gangway::internal {

// Where a plugin's name is looked up, in order.
std::vector<std::string> PluginFolders();

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_PLUGIN_FOLDERS_H_
