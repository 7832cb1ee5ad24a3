// A plugin's legacy runtime, reached through the plugin ABI with no Runtime in between.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_INSTANCE_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_INSTANCE_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "gangway/gpu.h"
#include "gangway/plugin_abi.h"
#include "gangway/runtime.h"

namespace gangway::testing {

// A gw_error that keeps the message.
struct AbiError : gw_error {
  AbiError();

  std::string message;
};

// A gw_bytes_sink that keeps what it is given.
struct BytesSink : gw_bytes_sink {
  BytesSink();

  std::vector<std::string> strings;
};

// Runtime::LoadPlugin, with a remedy for what the system's loader refuses.
absl::Status LoadPlugin(Runtime& runtime, const std::string& plugin,
                        const PluginOptions& options = {});

// A plugin that a Runtime has loaded, and so has found to be whole.
struct PluginLibrary {
  // Takes a name or a path, as Runtime::LoadPlugin does. `gpu` may be null.
  static absl::StatusOr<PluginLibrary> Open(const std::string& plugin, const Ref<Gpu>& gpu,
                                            const std::map<std::string, std::string>& settings);

  // Null if there is no driver, or if it has no such symbol.
  void* DriverSymbol(const char* name) const;

  std::string path;
  gw_plugin table;  // what an older table lacks is null
  std::map<std::string, std::string> settings;
  void* driver = nullptr;  // from dlopen
};

class Instance {
 public:
  static absl::StatusOr<std::unique_ptr<Instance>> Create(const PluginLibrary& library);
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { table.destroy(legacy); }

  std::vector<std::string> ListOps() const;

  const gw_plugin table;
  gw_legacy* const legacy;
  const gw_legacy_info info;

 private:
  Instance(const gw_plugin& table, gw_legacy* legacy, const gw_legacy_info& info)
      : table(table), legacy(legacy), info(info) {}
};

inline Device DeviceOf(DLDevice device) {
  return device.device_type == kDLCPU ? Device::Cpu() : Device::Gpu(device.device_id);
}

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_INSTANCE_H_
