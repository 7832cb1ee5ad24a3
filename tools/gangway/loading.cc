#include "loading.h"

#include "bridge/testing/plugin/instance.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::cli {

absl::StatusOr<Ref<Gpu>> OpenGpu(const GpuOptions& options) {
  if (options.driver == "none") return Ref<Gpu>();
  return Gpu::Open(options);
}

absl::StatusOr<std::unique_ptr<Runtime>> RuntimeFor(const Arguments& arguments, Ref<Gpu> gpu) {
  GW_ASSIGN_OR_RETURN(std::unique_ptr<Runtime> runtime, Runtime::Create({.gpu = std::move(gpu)}));
  const std::vector<std::string> named = arguments.All(kPluginOption.name);
  for (const std::string& plugin : named) GW_RETURN_IF_ERROR(testing::LoadPlugin(*runtime, plugin));
  for (const auto& [plugin, path] : ListPlugins()) {
    if (!named.empty()) break;
    if (const absl::Status status = testing::LoadPlugin(*runtime, plugin);
        !status.ok() && !IsAbsent(status)) {
      Warn(internal::MessageOf(status));
    }
  }
  for (const std::string& library : arguments.All(kKernelsOption.name))
    GW_RETURN_IF_ERROR(runtime->LoadKernels(library).status());
  return runtime;
}

}  // namespace gangway::cli
