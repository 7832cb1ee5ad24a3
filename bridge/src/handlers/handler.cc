// The handlers that run no kernel.
#include "handler.h"

namespace gangway::internal {
namespace {

class TraceHandler final : public Handler {
 public:
  explicit TraceHandler(Pointer next) : next_(std::move(next)) {}

  absl::Status Run(Invocation& invocation, Values& results) const override {
    const Call& call = invocation.call;
    TraceSpan span(invocation.services.tracer.get(), TraceCategory::kOp, call.name);
    absl::Status status = next_->Run(invocation, results);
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
  }

 private:
  const Pointer next_;
};

class RefusalHandler final : public Handler {
 public:
  explicit RefusalHandler(std::function<absl::Status(const Invocation&)> explain)
      : explain_(std::move(explain)) {}

  absl::Status Run(Invocation& invocation, Values& /*results*/) const override {
    return explain_(invocation);
  }

 private:
  const std::function<absl::Status(const Invocation&)> explain_;
};

class DecliningHandler final : public Handler {
 public:
  DecliningHandler(absl::Status why, Pointer next) : why_(std::move(why)), next_(std::move(next)) {}

  absl::Status Run(Invocation& invocation, Values& results) const override {
    invocation.kernel_declined = why_;
    return next_->Run(invocation, results);
  }

 private:
  const absl::Status why_;
  const Pointer next_;
};

class PolicyHandler final : public Handler {
 public:
  PolicyHandler(absl::Status (*explain)(const Invocation&), Pointer next)
      : explain_(explain), next_(std::move(next)) {}

  absl::Status Run(Invocation& invocation, Values& results) const override {
    return invocation.call.may_fall_back ? next_->Run(invocation, results) : explain_(invocation);
  }

 private:
  absl::Status (*const explain_)(const Invocation&);
  const Pointer next_;
};

}  // namespace

Handler::Pointer Declining(std::string_view reason, Handler::Pointer next) {
  return std::make_unique<DecliningHandler>(Decline(reason), std::move(next));
}

Handler::Pointer Forbidden(absl::Status (*explain)(const Invocation&), Handler::Pointer next) {
  return std::make_unique<PolicyHandler>(explain, std::move(next));
}

Handler::Pointer Traced(Handler::Pointer next) {
  return std::make_unique<TraceHandler>(std::move(next));
}

Handler::Pointer Refusal(std::function<absl::Status(const Invocation&)> explain) {
  return std::make_unique<RefusalHandler>(std::move(explain));
}

}  // namespace gangway::internal
