// The list of the entry points that the simulator has.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_API_LOOKUP_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_API_LOOKUP_H_

#include <string_view>

namespace gangway::simulator {

// Whether `name`, without a version suffix, is an entry point whose calls are counted.
bool IsCountedEntryPoint(std::string_view name);

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_API_LOOKUP_H_
