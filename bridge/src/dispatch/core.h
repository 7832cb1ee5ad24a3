// Everything that a Runtime is made of.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_

#include "bridge/src/checks/capture.h"
#include "op_table.h"

namespace gangway::internal {

// A tensor type that was added from C. See gw_tensor_type.
struct ObjectType;

struct Core : Services {
  using Services::Services;

  // In api/add_device.cc.
  absl::Status CheckNewKind(const DeviceKind& kind) const;
  absl::StatusOr<Device> AddKind(DeviceKind kind);
  absl::Status CheckKindForKernel(std::string_view op, std::string_view kind) const;

  Capture capture;
  OpTable ops{*this};
  std::mutex object_types_mutex;
  std::map<std::string, std::shared_ptr<const ObjectType>, std::less<>> object_types;
  std::mutex kinds_mutex;
  std::shared_ptr<void> framework_device;  // which stops working when this goes
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_
