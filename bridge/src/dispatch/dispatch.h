// Issues a call of an op: finds out what it writes, and runs it at once or gives it a job.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_DISPATCH_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_DISPATCH_H_

#include "core.h"

namespace gangway::internal {

// What Runtime::Bind has worked out.
struct Binding final : RefCounted {
  Binding(Core& core, const Op& op, absl::Span<const Attr> attrs, CallOptions options);

  Core& core;
  const Op& op;
  const std::vector<Attr> attrs;
  const CallOptions options;
  PreparedOps prepared;
};

absl::Status CheckNames(absl::Span<const Attr> attrs);

// Completes `call`, and gives the chains that it is for.
absl::StatusOr<const Chains*> Resolve(Core& core, const Op& op, Call& call);

// For a call that is refused before its op is known. It may well have been a write.
Results Refuse(Core& core, std::string_view op, const Call& call, const absl::Status& cause);

// Runtime::Execute and ExecuteSync. `binding` is null for a call by name.
Results Issue(Core& core, const Op& op, Call& call, Binding* binding);
absl::StatusOr<Values> RunInTurn(Core& core, const Op& op, Call& call);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_DISPATCH_H_
