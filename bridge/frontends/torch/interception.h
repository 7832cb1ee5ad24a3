// What a TorchDispatch keeps for its runtime.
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

class Interception {
 public:
  // What is worked out once for each op.
  struct Op {
    const gw_intercepted_op* bound;  // null if it is only a way to call others
    bool is_aten;
    bool detaches;
    Guard guard;
  };

  // Takes `runtime`.
  explicit Interception(gw_interceptor* runtime);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception() { runtime_.destroy(&runtime_); }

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

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
