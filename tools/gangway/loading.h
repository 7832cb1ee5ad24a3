// Opening drivers and plugins as the command line asks.
#ifndef GANGWAY_TOOLS_GANGWAY_LOADING_H_
#define GANGWAY_TOOLS_GANGWAY_LOADING_H_

#include <memory>
#include <string>

#include "command.h"
#include "gangway/runtime.h"

namespace gangway::cli {

inline constexpr Command::Option kDriverOption = {
    "driver", "DRIVER", "the CUDA driver: real, simulated, none, or a library's path"};
inline constexpr Command::Option kPluginOption = {
    "plugin", "PLUGIN", "load this name or path, not all that are found; may be repeated"};
inline constexpr Command::Option kKernelsOption = {"kernels", "LIBRARY",
                                                   "load a kernel library; may be repeated"};

// Null for the driver "none".
absl::StatusOr<Ref<Gpu>> OpenGpu(const GpuOptions& options);

// A runtime with the plugins of kPluginOption. Without that option it has all that are found, and
// one that fails to load is only a warning. It also has the libraries of kKernelsOption.
absl::StatusOr<std::unique_ptr<Runtime>> RuntimeFor(const Arguments& arguments, Ref<Gpu> gpu);

// Whether a plugin failed to load only because its framework is not installed.
inline bool IsAbsent(const absl::Status& error) { return absl::IsUnavailable(error); }

}  // namespace gangway::cli

#endif  // GANGWAY_TOOLS_GANGWAY_LOADING_H_
