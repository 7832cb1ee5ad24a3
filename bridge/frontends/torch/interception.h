// What the front end keeps for one runtime.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <string>
#include <unordered_map>

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <optional>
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

// ---- In intercepted_call.cc ----

// Null while a native kernel runs, and on a thread that PyTorch has copied the key to.
inline thread_local constinit Interception* thread_interception = nullptr;

// A KernelAtKey.
void Intercept(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               c10::Stack* stack);
// For an op that has come to the device's own key.
void InterceptOnDevice(Interception& interception, const c10::OperatorHandle& op,
                       c10::DispatchKeySet keys, c10::Stack* stack);

// ---- In gpu_call.cc ----

// The GPU of the first written tensor, else of the first tensor, else the first that is named.
// Gives each plain "cuda" its index, which is the current device's only until the op starts.
std::optional<c10::Device> ChooseGpu(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

// See gw_front_end.
gw_code FindCurrentStream(int32_t gpu, void** stream, int64_t* number, gw_error* error);
gw_code AllocateOnGpu(int32_t gpu, const int64_t* stream, size_t size, void** data,
                      gw_handle** storage, gw_error* error);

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
