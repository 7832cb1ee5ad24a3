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

  Capture capture;
  OpTable ops{*this};
  std::mutex object_types_mutex;
  std::map<std::string, std::shared_ptr<const ObjectType>, std::less<>> object_types;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_
