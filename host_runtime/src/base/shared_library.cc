#include "host_runtime/internal/base/shared_library.h"

#include <dlfcn.h>
#include <elf.h>

#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "host_runtime/internal/base/text.h"

namespace gangway::internal {
namespace {

// dlopen maps a library's segments without looking at the file's size, and dies of SIGBUS if one is
// cut short. It reports every other kind of bad file itself.
bool IsTruncated(const std::string& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return false;
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](uint64_t offset, auto& part) {
    file.seekg(static_cast<std::streamoff>(offset));
    return file.read(reinterpret_cast<char*>(&part), sizeof(part)).good();
  };
  Elf64_Ehdr header{};
  if (!read(0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64)
    return false;
  Elf64_Phdr segment{};
  for (size_t i = 0; i < header.e_phnum && read(header.e_phoff + i * sizeof(segment), segment);
       ++i) {
    if (segment.p_type == PT_LOAD && segment.p_offset + segment.p_filesz > size) return true;
  }
  return false;
}

}  // namespace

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
  if (library.find('/') != std::string::npos && IsTruncated(library))
    return absl::DataLossError(Cat(library, " is cut short. Build or copy it again."));
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) return absl::NotFoundError(dlerror());
  void* address = dlsym(handle, symbol);
  if (address == nullptr) return absl::NotFoundError(Cat(library, " does not export ", symbol));
  return address;
}

}  // namespace gangway::internal
