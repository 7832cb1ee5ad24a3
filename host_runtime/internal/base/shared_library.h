// Loading plugins and drivers.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARED_LIBRARY_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARED_LIBRARY_H_

#include <string>

#include "absl/status/statusor.h"

namespace gangway::internal {

// The folder of the modules that come with Gangway: gangway/, beside the library itself.
std::string ModuleFolder();

// Loads a library privately and finds a symbol in it. The library is never unloaded, since
// frameworks leave threads and exit handlers behind.
absl::StatusOr<void*> LoadSymbol(const std::string& library, const char* symbol);

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARED_LIBRARY_H_
