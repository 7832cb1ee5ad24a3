// The embedder's functions for a kind of device. Whatever may call them keeps this alive.
#ifndef GANGWAY_GPU_RUNTIME_SRC_ADDED_ADDED_DRIVER_H_
#define GANGWAY_GPU_RUNTIME_SRC_ADDED_ADDED_DRIVER_H_

#include "gangway/device_kind.h"
#include "gpu_runtime/src/poller.h"
#include "host_runtime/internal/base/fork.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {

class AddedDriver final : public RefCounted {
 public:
  explicit AddedDriver(DeviceKind kind) : kind(std::move(kind)) {}

  // Calls one that can fail. Its error names it.
  template <typename Result, typename... Parameters, typename... Args>
  Result Call(Device device, const char* name, const std::function<Result(Parameters...)>& function,
              Args... args) const {
    if (made.inherited()) {
      return FailedPrecondition(device,
                                " was added before the process forked. Use it in the "
                                "parent, or start the child with a new interpreter or program.");
    }
    Result result = Guarded<Result>([&] { return function(args...); });
    if (result.ok()) return result;
    if constexpr (std::same_as<Result, absl::Status>) {
      return Annotate(result, name, " failed on ", device);
    } else {
      return Annotate(result.status(), name, " failed on ", device);
    }
  }

  const DeviceKind kind;
  const ForkStamp made;
  Poller poller;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_ADDED_ADDED_DRIVER_H_
