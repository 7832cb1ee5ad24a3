// What the front end keeps for one runtime.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <string>
#include <unordered_map>

#include "bridge/plugins/torch/guards.h"
#include "gangway/intercept_abi.h"

namespace gangway::pytorch {

// Receives the message of one of Gangway's errors.
class Failure : public gw_error {
 public:
  Failure();

  // Throws it as the c10::Error of its kind, unless `code` is GW_OK.
  void ThrowIf(gw_code code) const {
    if (code != GW_OK) Throw(code);
  }

 private:
  [[noreturn]] void Throw(gw_code code) const;

  std::string message_;
};

using Interception = gw_front_end_state;

}  // namespace gangway::pytorch

struct gw_front_end_state {
 public:
  // What is worked out once for each op.
  struct Op {
    const gw_intercepted_op* bound;  // null if it is only a way to call others
    bool is_aten;
    gangway::pytorch::Guard guard;
    const gw_op* digest;  // the plugin's, if it is bound
  };

  explicit gw_front_end_state(gw_interceptor& runtime) : runtime_(runtime) {}

  gw_interceptor& runtime() const { return runtime_; }
  const Op& Find(const c10::OperatorHandle& op);

 private:
  static uint64_t NextId();
  const Op& FindShared(const c10::OperatorHandle& op);

  gw_interceptor& runtime_;
  const uint64_t id_ = NextId();
  std::mutex mutex_;
  std::unordered_map<c10::OperatorHandle, Op> ops_;
};

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
