// A handler runs a call, or passes it to the next one. An op has a chain of them for each kind of
// device, in this order:
//
//   tracing -> counting -> native kernel -> policy -> plugin on the device -> plugin on the host
//
// OpTable::Link makes them, and puts in the others where they are wanted.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_

#include <memory>

#include "invocation.h"
#include "services.h"

namespace gangway::internal {

class Handler {
 public:
  using Pointer = std::shared_ptr<const Handler>;

  virtual ~Handler() = default;

  // `results` is empty to begin with.
  virtual absl::Status Run(Invocation& invocation, Values& results) const = 0;
};

// The handler whose Run is `run`.
template <typename Function>
Handler::Pointer HandlerOf(Function run) {
  struct Made final : Handler {
    explicit Made(Function run) : run(std::move(run)) {}
    absl::Status Run(Invocation& invocation, Values& results) const override {
      return run(invocation, results);
    }
    const Function run;
  };
  return std::make_shared<Made>(std::move(run));
}

// Each of these takes the rest of its chain.

// Runs a call that has kInto as one that has not, and sees that its results get there. With
// `plugin_may_write`, the plugin is offered the destinations.
Handler::Pointer WithDestinations(bool plugin_may_write, const Handler::Pointer& next);
// Makes tensors of the numbers that stand for them.
Handler::Pointer WithNumbersAsTensors(const Handler::Pointer& next);
// Counts and times the call's signature.
Handler::Pointer Tallied(Handler::Pointer next);
// Has the call count as declined, for that reason.
Handler::Pointer Declining(std::string_view reason, const Handler::Pointer& next);
// Fails with what `explain` returns, unless the call may fall back whatever the policy lists.
Handler::Pointer Forbidden(absl::Status (*explain)(const Invocation&),
                           const Handler::Pointer& next);
// Puts a slice in the trace for whatever the rest does.
Handler::Pointer Traced(const Handler::Pointer& next);
// Passes on what the kernel declines.
Handler::Pointer WithKernel(const NativeKernel& kernel, Handler::Pointer next);
// Runs the op in its plugin, on the call's device. Passes on what that has no GPU kernel for.
Handler::Pointer FallbackOnDevice(const LegacyOp& op, Handler::Pointer next);

// Runs an added device's op with `next`, on the host: on the same bytes, or on their mirrors.
Handler::Pointer OnHostViews(const Handler::Pointer& next);

// These end a chain.

// Runs a GPU's op in its plugin, on the host.
Handler::Pointer FallbackOnHost(const LegacyOp& op);
// Fails with what `explain` returns.
Handler::Pointer Refusal(const std::function<absl::Status(const Invocation&)>& explain);

// For a kernel with no handler after it: what it declines fails, with Invocation::kernel_declined
// set.
Handler::Pointer KernelAlone(const NativeKernel& kernel);

// Whether the call has anything but tensors for a parameter with GW_PARAMETER_MAKES_TENSOR.
bool HasNumbersForTensors(const Call& call);

// ---- In conform.cc ----

// Whether a written operand has an element twice, or shares some of its bytes with another operand.
// A kernel's result would then depend on the order of its loop.
bool WritesOverItself(const Invocation& invocation);
// Fails for a result that should be a written argument and is not. Copies one that a later write
// would change by surprise: a broadcast that is no view, or an immutable value over writable
// memory. The results have their values, and fit the call's schema.
absl::Status ConformResults(Invocation& invocation, Values& results);

// ---- In builtin_kernels.cc ----

struct BuiltinKernel {
  std::string_view op;
  Kernel function;  // for any device
  std::vector<size_t> writes;
};

std::vector<BuiltinKernel> BuiltinKernels(Services& services);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_
