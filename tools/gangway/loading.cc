#include "loading.h"

#include "absl/strings/match.h"

namespace gangway::cli {

absl::StatusOr<Ref<Gpu>> OpenGpu(const GpuOptions& options) {
  if (options.driver == "none") return Ref<Gpu>();
  return Gpu::Open(options);
}

absl::Status LoadPlugin(Runtime& runtime, const std::string& plugin, const PluginOptions& options) {
  constexpr std::string_view kRebuild =
      "Build it against the version of its framework that is here";
  constexpr std::pair<std::string_view, std::string_view> kRemedies[] = {
      {"cannot open shared object",
       "Check the path. If it is of a library that the plugin needs, install that or add its "
       "folder to LD_LIBRARY_PATH"},
      {"undefined symbol", kRebuild},
      {"not found (required by", kRebuild},
      {" ELF ", "Build it for this machine, as a shared library"},
      {"file too short", "Build or install it again"},
      {"does not export", "Define that function as gangway/plugin_abi.h declares it"},
  };
  absl::Status status = runtime.LoadPlugin(plugin, options);
  // A message that has a remedy already ends as a sentence does.
  if (status.ok() || status.message().ends_with('.')) return status;
  for (const auto& [symptom, remedy] : kRemedies) {
    if (!absl::StrContains(status.message(), symptom)) continue;
    return {status.code(), absl::StrCat(status.message(), ". ", remedy, ".")};
  }
  return status;
}

absl::StatusOr<std::unique_ptr<Runtime>> RuntimeFor(const Arguments& arguments, Ref<Gpu> gpu) {
  absl::StatusOr<std::unique_ptr<Runtime>> runtime = Runtime::Create({.gpu = std::move(gpu)});
  if (!runtime.ok()) return runtime;
  const std::vector<std::string> named = arguments.All(kPluginOption.name);
  for (const std::string& plugin : named) {
    if (absl::Status status = LoadPlugin(**runtime, plugin); !status.ok()) return status;
  }
  if (!named.empty()) return runtime;
  for (const auto& [plugin, path] : ListPlugins()) {
    if (const absl::Status status = LoadPlugin(**runtime, plugin); !status.ok()) {
      Warn(status.message());
    }
  }
  return runtime;
}

}  // namespace gangway::cli
