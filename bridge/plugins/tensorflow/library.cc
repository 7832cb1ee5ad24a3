#include "library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string>

#include "gangway/sdk/error.h"

namespace gangway::tf {
namespace {

namespace fs = std::filesystem;
using sdk::Fail;

// With the library that it needs, it has the whole C API, and Python's package uses the same two.
// libtensorflow has a second copy of both, and aborts a process that has imported that package.
constexpr char kLibrary[] = "libtensorflow_cc.so.2";

// TensorFlow would bind to a protobuf that the process exports, and crash unless that is its own.
void RefuseOtherProtobuf(const fs::path& library) {
  for (const char* symbol : {"_ZN6google8protobuf23ShutdownProtobufLibraryEv",
                             "_ZN6google8protobuf8internal13OnShutdownRunEPFvPKvES3_"}) {
    Dl_info protobuf{};
    const void* address = dlsym(RTLD_DEFAULT, symbol);
    if (address == nullptr || dladdr(address, &protobuf) == 0) continue;
    const fs::path file = protobuf.dli_fname;
    const std::string name = file.filename();
    const fs::path neighbour = file.parent_path() / kLibrary;
    std::error_code ignored;
    if ((name.starts_with("libprotobuf") || name.starts_with("libtensorflow_framework")) &&
        fs::equivalent(neighbour, library.has_parent_path() ? library : neighbour, ignored)) {
      continue;
    }
    Fail(GW_FAILED_PRECONDITION, file.string(),
         " exports a protobuf of its own, which would crash TensorFlow as it loads. Link protobuf "
         "statically, and without -rdynamic or with -Wl,--exclude-libs,libprotobuf.a.");
  }
}

// PyTorch exports the ints FLAGS_v and FLAGS_minloglevel, and conda's TensorFlow loads abseil's
// log_flags, which has objects of those names. In a program that links PyTorch, abseil would take
// the ints for its own and crash. So it is loaded first, bound to its own symbols.
void ShieldAbseilFlags(fs::path library) {
  if (dlsym(RTLD_DEFAULT, "FLAGS_minloglevel") == nullptr) return;
  dlopen(library.replace_filename("libabsl_log_flags.so").c_str(),
         RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
}

void* OpenLibrary() {
  if (dlsym(RTLD_DEFAULT, "TFE_NewContext") != nullptr) return RTLD_DEFAULT;
  if (void* loaded = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  const char* folder = std::getenv("GANGWAY_TENSORFLOW_DIR");
  std::error_code ignored;
  const fs::path library = folder != nullptr && *folder != '\0'
                               ? fs::weakly_canonical(fs::absolute(folder) / kLibrary, ignored)
                               : kLibrary;
  RefuseOtherProtobuf(library);
  ShieldAbseilFlags(library);
  if (void* opened = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)) return opened;
  const std::string cause = dlerror();
  const bool absent = cause.starts_with(library.string() + ": cannot open");
  Fail(absent ? GW_UNAVAILABLE : GW_FAILED_PRECONDITION, "TensorFlow does not load (", cause,
       "). Set GANGWAY_TENSORFLOW_DIR to the folder of its Python package.");
}

template <typename Function>
void Find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function != nullptr) return;
  Fail(GW_FAILED_PRECONDITION, "TensorFlow ", TF_Version != nullptr ? TF_Version() : "here",
       " has no ", name, ". Install a version from 2.19 to 2.22.");
}

}  // namespace

void LoadTensorFlow() {
  static std::mutex mutex;
  static bool loaded = false;
  const std::lock_guard lock(mutex);
  if (loaded) return;
  void* library = OpenLibrary();
  Find(library, "TF_Version", TF_Version);
#define GW_FIND(result, name, parameters) Find(library, #name, name);
  GW_TENSORFLOW_ENTRY_POINTS(GW_FIND)
#undef GW_FIND
  loaded = true;
}

}  // namespace gangway::tf
