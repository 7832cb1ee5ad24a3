// The reference runtime's ops, and how a call's arguments reach them.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_OPS_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_OPS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "gangway/plugin_abi.h"
#include "gpu.h"
#include "tensor.h"

namespace reference {

inline constexpr size_t kMaxParameters = 3;

// A call's arguments in the order of its op's parameters, null where left out.
using Arguments = std::array<const gw_value*, kMaxParameters>;

// Matches positional and named arguments to parameters, without looking at their values.
Arguments Bind(const gw_call& call);

// What an op runs with.
struct Invocation {
  const gw_call& call;
  Arguments arguments;
  Gpu* gpu;  // null on the host
  std::atomic<int64_t>& counter;
};

using Result = std::variant<Tensor, std::vector<Tensor>, int64_t>;

std::span<const gw_op> Ops();

}  // namespace reference

struct gw_op {
  std::string_view name;
  std::array<std::string_view, reference::kMaxParameters> parameters;
  reference::Result (*run)(const reference::Invocation&);
  uint32_t flags = 0;  // A GW_OP_WRITES op writes its first parameter.
  bool host_only = false;
};

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_OPS_H_
