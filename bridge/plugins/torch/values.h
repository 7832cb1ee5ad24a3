// Arguments and results, between the ABI's values and the dispatcher's.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_VALUES_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_VALUES_H_

#include <ATen/core/stack.h>

#include "gangway/plugin_abi.h"
#include "gpus.h"
#include "op.h"

namespace gangway::pytorch {

// Pushes one value for each of the op's parameters: its argument, checked, or else its default.
// Returns whether every tensor IsOrdinary, and none is copy-on-write.
bool PushArguments(const Gpus& gpus, const gw_call& call, const Arguments& arguments,
                   c10::Stack& stack);

// Gives the results on `stack` to `sink`. No two handles, nor a handle and an argument, are the
// same TensorImpl.
// With `arguments`, a result that is a written one goes back as GW_VALUE_ARGUMENT.
void DeliverResults(const gw_op& op, const Arguments* arguments, c10::Stack& stack,
                    gw_result_sink* sink);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_VALUES_H_
