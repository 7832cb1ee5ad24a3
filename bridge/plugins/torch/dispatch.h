// Finding and running ATen ops. This header keeps the dispatcher's own out of its includers.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_DISPATCH_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_DISPATCH_H_

#include <cstdint>

#include "gangway/plugin_abi.h"
#include "gpus.h"

namespace gangway::pytorch {

inline constexpr char kOpPrefix[] = "aten::";

// As in gw_plugin, but they throw. An op lives as long as the process, as the dispatcher does.
const gw_op* FindOp(const char* name, uint32_t* flags);
void ListOps(gw_bytes_sink* sink);
void Effects(const gw_call& call, uint8_t* arg_flags);
void Place(const gw_call& call, uint8_t* arg_flags);
void Execute(const Gpus& gpus, const gw_call& call, gw_result_sink* sink);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_DISPATCH_H_
