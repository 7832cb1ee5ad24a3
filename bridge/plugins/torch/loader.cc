// What Gangway loads as the plugin. It uses no symbol of PyTorch's, so it loads beside any version,
// and it loads the rest only beside the one that that was compiled for.
#include <dlfcn.h>
#include <torch/headeronly/version.h>

#include <cstdint>
#include <filesystem>
#include <string>

#include "gangway/plugin_abi.h"

namespace {

std::string VersionName(uint64_t major, uint64_t minor) {
  return "PyTorch " + std::to_string(major) + "." + std::to_string(minor);
}

std::string VersionInProcess() {
  const auto get = reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"));
  const uint64_t packed = get != nullptr ? get() : 0;
  return packed != 0 ? VersionName(packed >> 56, packed >> 48 & 0xff) : "an older PyTorch";
}

const gw_plugin* Refuse(const std::string& why) {
  return new gw_plugin{.struct_size = sizeof(gw_plugin),
                       .abi_version = GW_PLUGIN_ABI_VERSION,
                       .refusal = (new std::string(why))->c_str()};
}

const gw_plugin* Load() {
  const std::string built_for = VersionName(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
  if (const std::string found = VersionInProcess(); found != built_for) {
    return Refuse("it was built for " + built_for + ", and this process has " + found +
                  ". Build Gangway against that one, or install " + built_for + ".");
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&Load), &self);
  std::error_code ignored;
  const std::filesystem::path rest =
      std::filesystem::canonical(self.dli_fname, ignored).replace_filename("gangway_aten.so");
  void* library = dlopen(rest.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Refuse(std::string(dlerror()) + ". Install Gangway again.");
  return reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(library, "gw_get_plugin"))();
}

}  // namespace

const gw_plugin* gw_get_plugin() {
  static const gw_plugin* const kTable = Load();
  return kTable;
}
