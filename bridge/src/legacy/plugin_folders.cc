#include "plugin_folders.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "gangway/runtime.h"
#include "host_runtime/internal/base/shared_library.h"

namespace gangway {

std::vector<std::string> internal::PluginFolders() {
  const char* variable = std::getenv("GANGWAY_PLUGIN_PATH");
  std::vector<std::string> folders =
      absl::StrSplit(variable != nullptr ? variable : "", ':', absl::SkipEmpty());
  folders.push_back(ModuleFolder());
  return folders;
}

std::map<std::string, std::string> ListPlugins() {
  std::map<std::string, std::string> plugins;
  for (const std::string& folder : internal::PluginFolders()) {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string file = entry->path().filename();
      std::string_view name = file;
      if (!absl::ConsumePrefix(&name, "libgangway_") || !absl::ConsumeSuffix(&name, ".so"))
        continue;
      // The simulator lies among the plugins.
      if (std::error_code ignored; name == "simulator" || !entry->exists(ignored)) continue;
      plugins.emplace(name, entry->path());
    }
  }
  return plugins;
}

}  // namespace gangway
