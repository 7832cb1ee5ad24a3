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
void DescribeOp(const gw_op& op, gw_schema_sink* sink);
bool TakesDestinations(const gw_call& call);
// `execute`, for a call with GW_CALL_INTO.
void ExecuteInto(const Gpus& gpus, const gw_call& call);
void GetRandomState(const gw_call& call, gw_bytes_sink* states);
void SetRandomState(const gw_call& call, const gw_bytes* states);

inline bool HasFlag(const gw_call& call, uint32_t flag) {
  return call.struct_size > offsetof(gw_call, flags) && (call.flags & flag) != 0;
}

// All of the plugin's table but its `front_end`.
gw_plugin Table();

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_DISPATCH_H_
