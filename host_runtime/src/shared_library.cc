#include "shared_library.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/str_cat.h"

namespace gangway::internal {

std::string ModuleFolder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&ModuleFolder), &self);
  std::error_code ignored;
  return std::filesystem::weakly_canonical(self.dli_fname, ignored).parent_path() / "gangway";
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
