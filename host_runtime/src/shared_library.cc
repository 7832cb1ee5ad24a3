#include "shared_library.h"

#include <dlfcn.h>

#include <climits>
#include <filesystem>

#include "absl/strings/str_cat.h"

namespace gangway::internal {

std::string ModuleFolder() {
  Dl_info self{};
  void* link_map = nullptr;
  dladdr1(reinterpret_cast<void*>(&ModuleFolder), &self, &link_map, RTLD_DL_LINKMAP);
  std::filesystem::path library = self.dli_fname;
  // The library may have been loaded by a relative path, from a working folder since left.
  if (char origin[PATH_MAX]; library.is_relative() && dlinfo(link_map, RTLD_DI_ORIGIN, origin) == 0)
    library = origin / library.filename();
  std::error_code ignored;
  return std::filesystem::weakly_canonical(library, ignored).parent_path() / "gangway";
}

absl::StatusOr<void*> LoadSymbol(const std::string& library, const char* symbol) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) return absl::NotFoundError(dlerror());
  void* address = dlsym(handle, symbol);
  if (address == nullptr)
    return absl::NotFoundError(absl::StrCat(library, " does not export ", symbol));
  return address;
}

}  // namespace gangway::internal
