// A handler runs a call, or passes it to the next one. An op has a chain of them for the host and
// one for GPUs, in this order:
//
//   tracing -> its native kernel -> its plugin on the device -> its plugin on the host -> an error
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_

#include <memory>

#include "invocation.h"

namespace gangway::internal {

class Handler {
 public:
  using Pointer = std::unique_ptr<const Handler>;

  virtual ~Handler() = default;

  // `results` is empty to begin with.
  virtual absl::Status Run(Invocation& invocation, Values& results) const = 0;
};

// Each of these takes the rest of its chain.

// Puts a slice in the trace for whatever the rest does.
Handler::Pointer Traced(Handler::Pointer next);
// Passes on what the kernel declines.
Handler::Pointer WithKernel(const NativeKernel& kernel, Handler::Pointer next);
// Runs the op in its plugin, on the call's device. Passes on what that has no GPU kernel for.
Handler::Pointer FallbackOnDevice(const LegacyOp& op, Handler::Pointer next);

// These end a chain.

// Runs a GPU's op in its plugin, on the host.
Handler::Pointer FallbackOnHost(const LegacyOp& op);
// Fails with what `explain` returns.
Handler::Pointer Refusal(std::function<absl::Status(const Invocation&)> explain);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_HANDLER_H_
