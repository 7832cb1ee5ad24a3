// The state of the random generators that a call could draw on.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_RANDOM_STATE_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_RANDOM_STATE_H_

#include <string>
#include <vector>

#include "bridge/src/handlers/invocation.h"

namespace gangway::internal {

class RandomState {
 public:
  using States = std::vector<std::string>;

  // Whether the states below are all that the call's values could vary with.
  static bool IsKnown(const Call& call) {
    return !call.Is(GW_OP_STATEFUL) || call.legacy->plugin().table().get_random_state != nullptr;
  }

  explicit RandomState(const Invocation& invocation)
      : call_(invocation.call),
        abi_(call_.legacy != nullptr ? call_.legacy->op : nullptr, call_.args, call_.attrs,
             invocation.device) {
    for (size_t i = 0; const Operand& operand : invocation.operands) {
      const LegacyValue* legacy = AsLegacy(operand.tensor);
      abi_.DescribeTensor(i, operand.tensor);
      abi_.SetHandle(i++,
                     IsAsked() && legacy != nullptr && &legacy->plugin() == &call_.legacy->plugin()
                         ? legacy->handle()
                         : nullptr);
    }
  }

  absl::StatusOr<States> Get() const {
    absl::Status status;
    States states = CollectBytes([&](gw_bytes_sink* sink) {
      if (IsAsked())
        status = call_.legacy->plugin().Call(&gw_plugin::get_random_state, &abi_, sink);
    });
    GW_RETURN_IF_ERROR(status);
    return states;
  }

  absl::Status Set(const States& states) const {
    if (states.empty()) return absl::OkStatus();
    std::vector<gw_bytes> bytes;
    bytes.reserve(states.size());
    for (const std::string& state : states) bytes.push_back({state.data(), state.size()});
    return call_.legacy->plugin().Call(&gw_plugin::set_random_state, &abi_, bytes.data());
  }

 private:
  bool IsAsked() const { return call_.Is(GW_OP_STATEFUL) && IsKnown(call_); }

  const Call& call_;
  AbiCall abi_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_RANDOM_STATE_H_
