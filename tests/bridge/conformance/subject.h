// The plugin under test, and what the suite derives from its own description of itself.
// GANGWAY_CONFORMANCE_PLUGIN is the path of its library. If GANGWAY_CUDA_DRIVER is set, the GPUs
// that it declares are tested too.
#ifndef GANGWAY_TESTS_BRIDGE_CONFORMANCE_SUBJECT_H_
#define GANGWAY_TESTS_BRIDGE_CONFORMANCE_SUBJECT_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/plugin_abi.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

// The ops that the suite needs from a plugin. Each takes only tensors, by position.
struct OpNames {
  std::string_view plugin;
  const char* identity;    // of any dense dtype
  const char* add;         // of two float32 tensors of one shape
  const char* stateful;    // only looked up
  const char* add_into;    // adds its second argument to its first; null if tensors are immutable
  const char* transposed;  // a view of a matrix; null likewise
};

struct Subject {
  static const Subject& Get();

  std::string path;
  const gw_plugin& table;
  const OpNames& ops;
  Ref<Gpu> gpu;            // null without GANGWAY_CUDA_DRIVER
  void* driver = nullptr;  // that GPU's library, from dlopen
};

// A gw_error that keeps the message.
struct AbiError : gw_error {
  AbiError();
  // Fails the test if a failed call gave no message.
  absl::Status StatusOf(gw_code code) const;

  std::string message;
};

// One instance of the legacy runtime, reached through the ABI alone.
class Instance {
 public:
  Instance();
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { table.destroy(legacy); }

  // Calls a function of the table that can fail.
  template <typename Function, typename... Args>
  absl::Status Call(Function gw_plugin::* function, Args... args) const {
    AbiError error;
    return error.StatusOf((table.*function)(legacy, args..., &error));
  }

  bool Has(uint32_t flag) const { return (info.flags & flag) != 0; }
  std::vector<DType> dtypes() const;
  std::vector<Device> devices() const;

  const gw_plugin& table = Subject::Get().table;
  gw_legacy* legacy = nullptr;
  gw_legacy_info info = {.struct_size = sizeof(info)};
};

// Where a tensor's elements lie in an allocation that is aligned to 64 bytes.
struct Placement {
  std::string_view name;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t first_element = 0;
  size_t extra_bytes = 0;  // between the allocation's start and its element 0
  bool read_only = false;
};

// The elements that an allocation needs for every placement.
inline constexpr int64_t kRoom = 160;

// Those that a tensor of the dtype can have.
std::vector<Placement> PlacementsOf(DType dtype);
// Gives `memory` that placement, in a buffer of its own that also holds `owner`.
DenseTensor Place(const Placement& placement, DType dtype, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner);
// Why the plugin cannot share the tensor, going by what it declares.
std::optional<CopyReason> Obstacle(const Instance& instance, const DenseTensor& tensor);

// Bytes for any plugin's strings: empty, with a NUL, not UTF-8, and too long to be stored inline.
std::vector<std::string> AwkwardStrings();

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_CONFORMANCE_SUBJECT_H_
