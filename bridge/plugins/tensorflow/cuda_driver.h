// The few CUDA driver calls that the plugin makes itself. It needs no CUDA header or library.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CUDA_DRIVER_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CUDA_DRIVER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"

namespace gangway::tf {

class CudaDriver {
 public:
  // A driver that knows no memory and has no contexts.
  CudaDriver() = default;
  // `get_proc_address` is a cuGetProcAddress_v2, or null.
  explicit CudaDriver(void* get_proc_address);

  // The drivers that are in the process already. Loads none.
  static std::vector<CudaDriver> Loaded();

  // The device that holds `pointer`, if this driver allocated it.
  std::optional<int> OrdinalOf(const void* pointer) const;

  // Puts the thread's current CUDA context back when the result goes: TensorFlow leaves its own
  // current after a call.
  [[nodiscard]] auto KeepContext() const {
    return absl::Cleanup([this, before = CurrentContext()] {
      if (before && set_current_ != nullptr && CurrentContext() != before) set_current_(*before);
    });
  }

 private:
  std::optional<void*> CurrentContext() const;

  int (*pointer_get_attribute_)(void* value, int attribute, uint64_t pointer) = nullptr;
  int (*get_current_)(void** context) = nullptr;
  int (*set_current_)(void* context) = nullptr;
};

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_CUDA_DRIVER_H_
