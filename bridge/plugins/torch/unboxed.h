// Calls the commonest ops as C++ functions, which spares a small op a stack of boxed arguments.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_UNBOXED_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_UNBOXED_H_

#include <memory>

#include "gangway/plugin_abi.h"

namespace gangway::pytorch {

class UnboxedCall {
 public:
  // Null unless it is a pure op with one of a few signatures.
  static std::unique_ptr<UnboxedCall> For(const gw_op& op);
  virtual ~UnboxedCall() = default;

  // Execute, for a call on ordinary host tensors. For any other it does nothing, and returns false.
  virtual bool Try(const gw_call& call, gw_result_sink* sink) const = 0;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_UNBOXED_H_
