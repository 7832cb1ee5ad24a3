// The handlers that run no kernel.
#include "handler.h"

namespace gangway::internal {

Handler::Pointer Declining(std::string_view reason, const Handler::Pointer& next) {
  return HandlerOf([why = Decline(reason), next](Invocation& invocation, Values& results) {
    invocation.kernel_declined = why;
    return next->Run(invocation, results);
  });
}

Handler::Pointer Forbidden(absl::Status (*explain)(const Invocation&),
                           const Handler::Pointer& next) {
  return HandlerOf([explain, next](Invocation& invocation, Values& results) {
    return invocation.call.may_fall_back ? next->Run(invocation, results) : explain(invocation);
  });
}

Handler::Pointer Traced(const Handler::Pointer& next) {
  return HandlerOf([next](Invocation& invocation, Values& results) {
    const Call& call = invocation.call;
    TraceSpan span(invocation.services.tracer.get(), TraceCategory::kOp, call.name);
    absl::Status status = next->Run(invocation, results);
    if (!span.recording()) return status;
    if (invocation.deferred()) {
      span.Discard();
      return status;
    }
    span.Note("kernel", invocation.fell_back ? "fallback" : "native");
    span.Note("device", invocation.device.ToString());
    if (call.location.line() != 0)
      span.Note("issued_at", Cat(call.location.file_name(), ":", call.location.line()));
    if (!status.ok()) span.Note("error", MessageOf(status));
    return status;
  });
}

Handler::Pointer Refusal(const std::function<absl::Status(const Invocation&)>& explain) {
  return HandlerOf([explain](Invocation& invocation, Values&) { return explain(invocation); });
}

}  // namespace gangway::internal
