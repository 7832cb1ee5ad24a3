// gangway info: the driver, the devices and the plugins.
#include <iostream>
#include <set>

#include "bridge/testing/plugin/child.h"
#include "bridge/testing/plugin/instance.h"
#include "host_runtime/internal/base/status.h"
#include "loading.h"

namespace gangway::cli {
namespace {

using testing::DeviceOf;
using testing::Instance;
using testing::PluginLibrary;
using testing::RunInChild;
using testing::SendToParent;

// A function that prints its findings with SendToParent, and says whether all is well.
using Probe = absl::FunctionRef<bool()>;

bool RunProbe(Probe probe) {
  constexpr std::string_view kWell = "+";
  constexpr std::string_view kUnwell = "-";
  std::optional<bool> well;
  const absl::Status ended = RunInChild([&] { SendToParent(probe() ? kWell : kUnwell); },
                                        [&](std::string_view line) {
                                          if (line == kWell || line == kUnwell) {
                                            well = line == kWell;
                                          } else {
                                            std::cout << line << '\n';
                                          }
                                        });
  if (ended.ok() && well) return *well;
  std::cout << "    FAILED: " << (ended.ok() ? "the process exited" : ended.message())
            << ". Build it against the libraries that are here, or run this command in a debugger "
               "that follows forks.\n";
  return false;
}

bool DescribeDevices(const GpuOptions& options) {
  const absl::StatusOr<Ref<Gpu>> gpu = OpenGpu(options);
  if (!gpu.ok()) {
    SendToParent(internal::Cat("CUDA driver: none\n    ", gpu.status().message()));
  } else {
    SendToParent(internal::Cat("CUDA driver: ", *gpu ? (*gpu)->driver() : "none"));
  }
  SendToParent("\ndevices:\n  cpu:0  the host");
  for (int i = 0; gpu.ok() && *gpu && i < (*gpu)->num_devices(); ++i) {
    const absl::StatusOr<std::string> name = (*gpu)->DeviceName(Device::Gpu(i));
    SendToParent(
        internal::Cat("  ", Device::Gpu(i), "  ", name.ok() ? *name : name.status().message()));
  }
  return gpu.ok() || options.driver.empty();
}

std::string DescribeSharing(const gw_legacy_info& info) {
  std::vector<std::string> parts = {"compact"};
  if ((info.flags & GW_LEGACY_STRIDED) != 0) parts = {"strided"};
  if ((info.flags & GW_LEGACY_NEGATIVE_STRIDES) != 0) parts = {"any strides"};
  if (info.alignment > 1) parts.push_back(internal::Cat("aligned to ", info.alignment, " bytes"));
  parts.emplace_back((info.flags & GW_LEGACY_READ_ONLY) != 0 ? "read-only too" : "writable");
  return internal::Cat(internal::Join(parts, ", "), "; ", info.num_dtypes, " dtypes; rank up to ",
                       info.max_rank);
}

absl::Status DescribePlugin(const std::string& plugin, const GpuOptions& options) {
  GW_ASSIGN_OR_RETURN(const PluginLibrary library,
                      PluginLibrary::Open(plugin, OpenGpu(options).value_or(nullptr), {}));
  GW_ASSIGN_OR_RETURN(const std::unique_ptr<Instance> instance, Instance::Create(library));
  const gw_legacy_info& info = instance->info;
  std::vector<std::string> devices;
  devices.reserve(info.num_devices);
  for (size_t i = 0; i < info.num_devices; ++i) {
    devices.push_back(internal::Cat(DeviceOf(info.devices[i]), " as ", info.device_names[i]));
  }
  if (info.version != nullptr) SendToParent(internal::Cat("    version:  ", info.version));
  SendToParent(internal::Cat(
      "    ops:      ", instance->ListOps().size(), ", named ", library.table.op_prefix, "*\n",
      "    devices:  ", internal::Join(devices, ", "), "\n",  //
      "    shares:   ", DescribeSharing(info), "\n",          //
      "    tensors:  ", (info.flags & GW_LEGACY_IMMUTABLE) != 0 ? "immutable" : "mutable", "\n",
      "    stream:   ", (info.flags & GW_LEGACY_TAKES_STREAM) != 0 ? "takes one" : "hidden"));
  return absl::OkStatus();
}

Exit RunInfo(const Arguments& arguments) {
  const GpuOptions options = {.driver = arguments.Last(kDriverOption.name).value_or("")};
  std::cout << "gangway " GANGWAY_VERSION "\n\n";
  bool well = RunProbe([&] { return DescribeDevices(options); });

  const std::map<std::string, std::string> found = ListPlugins();
  const std::vector<std::string> named = arguments.All(kPluginOption.name);
  std::set<std::string> plugins(named.begin(), named.end());
  if (named.empty()) {
    plugins = {GANGWAY_USUAL_PLUGINS};
    for (const auto& [plugin, path] : found) plugins.insert(plugin);
  }
  std::cout << "\nplugins:\n";
  for (const std::string& plugin : plugins) {
    std::cout << "  " << plugin << (found.contains(plugin) ? "  " + found.at(plugin) : "") << '\n';
    well &= RunProbe([&] {
      const absl::Status status = DescribePlugin(plugin, options);
      if (status.ok()) return true;
      // The plugin may be there without its framework.
      const bool expected = !named.empty() || (found.contains(plugin) && !IsAbsent(status));
      SendToParent(
          internal::Cat(expected ? "    FAILED: " : "    not installed: ", status.message()));
      return !expected;
    });
  }
  return well ? Exit::kSuccess : Exit::kFailure;
}

}  // namespace

Command InfoCommand() {
  return {
      "info",
      "",
      "show the driver, the devices and the plugins, and why any fails to load",
      R"(Shows the CUDA driver, the devices, and each plugin that is found, with what it can share.
For a plugin that fails to load, it shows why and what to do.

The exit status is 1 if a plugin that was found or named, or a driver that was named, fails to load.
)",
      {kDriverOption, kPluginOption},
      RunInfo};
}

}  // namespace gangway::cli
