#include "instance.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include "host_runtime/internal/base/status.h"

namespace gangway::testing {

AbiError::AbiError()
    : gw_error{[](gw_error* self, const char* text) {
        static_cast<AbiError*>(self)->message = text != nullptr ? text : "";
      }} {}

BytesSink::BytesSink()
    : gw_bytes_sink{[](gw_bytes_sink* self, gw_bytes bytes) {
        static_cast<BytesSink*>(self)->strings.emplace_back(bytes.data, bytes.data + bytes.size);
      }} {}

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
  if (status.ok() || internal::MessageOf(status).ends_with('.')) return status;
  for (const auto& [symptom, remedy] : kRemedies) {
    if (!internal::Contains(internal::MessageOf(status), symptom)) continue;
    return {status.code(), internal::Cat(status.message(), ". ", remedy, ".")};
  }
  return status;
}

absl::StatusOr<PluginLibrary> PluginLibrary::Open(
    const std::string& plugin, const Ref<Gpu>& gpu,
    const std::map<std::string, std::string>& settings) {
  GW_ASSIGN_OR_RETURN(const auto runtime, Runtime::Create({.gpu = gpu}));
  GW_RETURN_IF_ERROR(LoadPlugin(*runtime, plugin, {.settings = settings}));

  const std::map<std::string, std::string> found = ListPlugins();
  PluginLibrary library = {.path = found.contains(plugin)
                                       ? found.at(plugin)
                                       : std::filesystem::absolute(plugin).string(),
                           .settings = settings};
  void* handle = dlopen(library.path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) return absl::NotFoundError("cannot find its library. Give its path.");
  const gw_plugin* table =
      reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(handle, "gw_get_plugin"))();
  const size_t size = std::min(table->struct_size, sizeof(gw_plugin));
  std::memcpy(&library.table, table, size - size % sizeof(void*));
  if (!gpu) return library;

  std::string driver = gpu->driver();
  if (driver == "real") driver = "libcuda.so.1";
  if (driver == "simulated") driver = "libgangway_simulator.so";
  library.driver = dlopen(driver.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library.driver == nullptr) return absl::InternalError(driver + " is not in the process");
  return library;
}

void* PluginLibrary::DriverSymbol(const char* name) const {
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

absl::StatusOr<std::unique_ptr<Instance>> Instance::Create(const PluginLibrary& library) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : library.settings) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  const gw_create_args args = {.struct_size = sizeof(args),
                               .cuda_get_proc_address = library.DriverSymbol("cuGetProcAddress_v2"),
                               .option_keys = keys.data(),
                               .option_values = values.data(),
                               .num_options = keys.size()};
  gw_legacy* legacy = nullptr;
  gw_legacy_info info = {.struct_size = sizeof(info)};
  AbiError error;
  if (const gw_code code = library.table.create(&args, &legacy, &info, &error); code != GW_OK) {
    return absl::Status(static_cast<absl::StatusCode>(code), error.message);
  }
  return std::unique_ptr<Instance>(new Instance(library.table, legacy, info));
}

std::vector<std::string> Instance::ListOps() const {
  BytesSink listed;
  table.list_ops(legacy, &listed);
  return std::move(listed.strings);
}

}  // namespace gangway::testing
