// Everything that a Runtime is made of.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_

#include "op_table.h"

namespace gangway::internal {

struct Core : Services {
  using Services::Services;

  OpTable ops{*this};
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_CORE_H_
