// The plugin under check: what it declares, and which of its ops the checks may run. A check that
// asks for what is not there is skipped, with the reason.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_SUBJECT_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_SUBJECT_H_

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "expect.h"
#include "gangway/runtime.h"
#include "gangway/simulator.h"
#include "instance.h"

// A function of gangway/simulator.h, or null if the driver is another.
#define GW_SIMULATOR(subject, function) \
  reinterpret_cast<decltype(&(function))>((subject).library.DriverSymbol(#function))

namespace gangway::testing {

// What an op does for the checks. Each takes only tensors, by position.
enum class Role { kIdentity, kAdd, kStateful, kAddInPlace, kTranspose };
struct RoleName {
  const char* option;  // of `gangway check`
  const char* meaning;
};
inline constexpr auto kRoles = std::to_array<RoleName>({
    {"identity", "returns its argument, of any dtype, without copying it"},
    {"add", "returns the sum of two float32 tensors of one shape"},
    {"stateful", "uses state outside its arguments; it is only looked up"},
    {"add-in-place", "adds its second argument to its first, and returns that"},
    {"transpose", "returns a transposed view of a matrix"},
});

class Subject {
 public:
  struct Options {
    std::string plugin;
    absl::StatusOr<Ref<Gpu>> gpu;  // null for none, or why the simulator did not load
    std::map<std::string, std::string> settings;
    // By role. Those of Gangway's own plugins are known.
    std::array<std::optional<std::string>, kRoles.size()> ops;
  };

  static absl::StatusOr<Subject> Load(const Options& options);

  bool Has(uint32_t flag) const { return (flags_ & flag) != 0; }
  TensorType type() const { return library.table.name; }
  // Why the plugin cannot share the tensor, going by what it declares.
  std::optional<CopyReason> Obstacle(const DenseTensor& tensor) const;
  // A line for each report that the stream checker has made since the last call.
  std::string TakeStreamReports() const;

  // These throw Skip.
  const char* Op(Role role) const;
  std::vector<Device> Gpus() const;
  void NeedDTypes() const;
  void NeedFloats() const;
  void NeedStrings() const;
  void NeedSimulator() const;

  PluginLibrary library;
  Ref<Gpu> gpu;               // null without a driver
  std::vector<DType> dtypes;  // those that Gangway knows
  size_t max_rank = 0;

 private:
  uint32_t flags_ = 0;
  size_t alignment_ = 1;
  std::vector<Device> gpus_;
  absl::Status driver_error_;
  std::vector<std::string> ops_;  // by role; empty if it was not named
};

struct Check {
  enum Scope {
    kOnce,        // on the host
    kEachDevice,  // one result for the host, and one for the GPUs
    kEachGpu,
  };

  const char* name;
  Scope scope;
  void (*run)(const Subject& subject, Device device);
};

// What plugin_abi.h requires, with no Runtime in between.
std::vector<Check> AbiChecks();
// What a Runtime promises with any plugin.
std::vector<Check> RuntimeChecks();
// The order of a plugin's GPU work, as the simulator sees it.
std::vector<Check> StreamChecks();

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_SUBJECT_H_
