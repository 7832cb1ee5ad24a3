// An op that runs until the test lets it finish, and other kernels made of a lambda.
#ifndef GANGWAY_TESTS_BRIDGE_CORE_GATE_H_
#define GANGWAY_TESTS_BRIDGE_CORE_GATE_H_

#include <atomic>
#include <functional>
#include <memory>

#include "host_runtime/internal/base/status.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

// Adds an op that calls `body` with its argument, and returns that argument unless `body` fails.
inline void AddStep(Runtime& runtime, std::string_view op,
                    std::function<absl::Status(const TensorHandle&)> body,
                    const KernelOptions& options = {}) {
  const auto kernel = [body = std::move(body)](KernelCall& call) -> absl::StatusOr<Values> {
    GW_RETURN_IF_ERROR(body(*call.args()[0].As<TensorHandle>()));
    return Values{call.args()[0]};
  };
  Ok(runtime.AddKernel(op, kernel, options));
}

// Adds `one` to `sum`, `count` times over.
inline TensorHandle AddOnes(Runtime& runtime, TensorHandle sum, const TensorHandle& one,
                            int count) {
  for (int i = 0; i < count; ++i) sum = runtime.Execute("tf.AddV2", {sum, one})[0];
  return sum;
}

class Gate {
 public:
  // Issues an op that returns `x` once the gate is open. Returns when it is running.
  TensorHandle Block(Runtime& runtime, const TensorHandle& x) {
    AddStep(runtime, "my.Gate", [state = state_](const TensorHandle& /*x*/) {
      state->entered = true;
      state->entered.notify_all();
      state->open.wait(false);
      return absl::OkStatus();
    });
    TensorHandle result = runtime.Execute("my.Gate", {x})[0];
    state_->entered.wait(false);
    return result;
  }
  void Open() const {
    state_->open = true;
    state_->open.notify_all();
  }

 private:
  struct State {
    std::atomic<bool> entered{false};
    std::atomic<bool> open{false};
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_CORE_GATE_H_
