// The plugins on disk.
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "host_runtime/internal/base/shared_library.h"
#include "plugin.h"

namespace gangway {
namespace {

// Where a plugin's name is looked up, in order.
std::vector<std::string> PluginFolders() {
  const char* variable = std::getenv("GANGWAY_PLUGIN_PATH");
  std::vector<std::string> folders =
      absl::StrSplit(variable != nullptr ? variable : "", ':', absl::SkipEmpty());
  folders.push_back(internal::ModuleFolder());
  return folders;
}

}  // namespace

absl::StatusOr<std::string> internal::FindPluginLibrary(std::string_view name) {
  if (name.find('/') != std::string_view::npos || name.ends_with(".so"))
    return std::filesystem::absolute(name);
  const std::vector<std::string> folders = PluginFolders();
  const std::string file = internal::Cat("libgangway_", name, ".so");
  for (const std::string& folder : folders) {
    std::string path = internal::Cat(folder, "/", file);
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return absl::NotFoundError(
      internal::Cat("there is no ", file, " in ", internal::Join(folders, " or "),
                    ". Build it, or add its folder to GANGWAY_PLUGIN_PATH."));
}

std::map<std::string, std::string> ListPlugins() {
  std::map<std::string, std::string> plugins;
  for (const std::string& folder : PluginFolders()) {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string file = entry->path().filename();
      absl::string_view name = file;
      if (!absl::ConsumePrefix(&name, "libgangway_") || !absl::ConsumeSuffix(&name, ".so"))
        continue;
      // The simulator lies among the plugins.
      if (std::error_code ignored; name == "simulator" || !entry->exists(ignored)) continue;
      plugins.emplace(std::string(name), entry->path());
    }
  }
  return plugins;
}

}  // namespace gangway
