// Resolves the names that Gangway and the legacy runtimes give devices.
#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "bridge/src/dispatch/core.h"

namespace gangway {
namespace {

using NamedDevice = internal::Plugin::NamedDevice;

// The parts of a name such as "/job:localhost/replica:0/task:0/device:GPU:0". "/device:GPU:0",
// "/gpu:0" and "GPU:0" have only the last. Empty if the name is not of that form.
using NameParts = std::map<std::string, std::string>;

NameParts ParseLegacyName(std::string_view name) {
  NameParts parts;
  if (name.starts_with('/')) name.remove_prefix(1);
  for (const absl::string_view part : absl::StrSplit(internal::ToAbseil(name), '/')) {
    auto [key, value] =
        std::pair<std::string, std::string>(absl::StrSplit(part, absl::MaxSplits(':', 1)));
    if (key != "job" && key != "replica" && key != "task") {
      value = absl::AsciiStrToUpper(key == "device" ? value : part);
      key = "device";
    }
    if (!parts.emplace(std::move(key), std::move(value)).second) return {};
  }
  return parts.contains("device") ? parts : NameParts();
}

// The plugins' own long names. For a kind of device that no plugin names that way, the names that
// TensorFlow would give by default.
std::vector<NamedDevice> LegacyNames(std::vector<NamedDevice> names,
                                     const std::vector<Device>& devices) {
  std::erase_if(names, [](const NamedDevice& named) { return !named.name.starts_with('/'); });
  const size_t num_given = names.size();
  for (const Device device : devices) {
    const auto same_kind = [&](const NamedDevice& named) {
      return named.device.is_gpu() == device.is_gpu();
    };
    if (device.is_added() || std::ranges::any_of(absl::MakeSpan(names).first(num_given), same_kind))
      continue;
    names.push_back(
        {"/job:localhost/replica:0/task:0/device:" + absl::AsciiStrToUpper(device.ToString()),
         device});
  }
  return names;
}

}  // namespace

absl::StatusOr<Device> Runtime::FindDevice(std::string_view name) const {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  const std::vector<Device> devices = ListDevices();
  for (const Device device : devices) {
    if (name == device.kind() && !device.is_gpu()) return device;
    if (name == device.ToString() ||
        (device.is_gpu() && name == internal::Cat("cuda:", device.ordinal())))
      return device;
  }
  std::vector<NamedDevice> given;
  for (const internal::LoadedPlugin* loaded : core_->plugins.All())
    std::ranges::copy(loaded->plugin->named_devices(), std::back_inserter(given));
  const auto exact = std::ranges::find(given, name, &NamedDevice::name);
  if (exact != given.end()) return exact->device;

  std::string known = internal::Join(devices, ", ");
  // "gpu:2" is Gangway's own name, whatever a plugin calls GPU:2.
  const NameParts wanted = name.starts_with("gpu:") ? NameParts() : ParseLegacyName(name);
  for (const NamedDevice& named : LegacyNames(given, devices)) {
    if (!wanted.empty() && std::ranges::includes(ParseLegacyName(named.name), wanted))
      return named.device;
    known += internal::Cat(", ", named.name, " (", named.device, ")");
  }
  if (core_->gpu() == nullptr && (name.starts_with("gpu:") || name.starts_with("cuda:")))
    known += ". This runtime has no GPU. Give it one with RuntimeOptions::gpu.";
  return absl::NotFoundError(internal::Cat("there is no device \"",
                                           absl::CHexEscape(internal::ToAbseil(name)),
                                           "\" in this process. The devices are: ", known));
}

}  // namespace gangway
