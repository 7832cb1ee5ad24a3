// Runtime::Bind, Execute and ExecuteSync, and calls of a BoundOp.
#include "bridge/src/dispatch/dispatch.h"

namespace gangway {
namespace internal {
namespace {

absl::StatusOr<const Op*> LookUp(Core& core, std::string_view name, absl::Span<const Attr> attrs) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  GW_RETURN_IF_ERROR(CheckNames(attrs));
  return core.ops.Find(name);
}

Results IssueByName(Core& core, std::string_view name, Call&& call) {
  const absl::StatusOr<const Op*> op = LookUp(core, name, call.attrs);
  return op.ok() ? Issue(core, **op, call, nullptr) : Refuse(core, name, call, op.status());
}

absl::StatusOr<Values> RunByName(Core& core, std::string_view name, Call&& call) {
  const absl::StatusOr<const Op*> op = LookUp(core, name, call.attrs);
  if (!op.ok()) return Annotate(op.status(), IssuedAt(name, call.location));
  return RunInTurn(core, **op, call);
}

// A call of a bound op. Its own attributes come before the bound ones.
struct BoundCall : Call {
  BoundCall(RefCounted& bound, absl::Span<const Value> args, absl::Span<const Attr> named,
            std::source_location location, bool given_up)
      : Call{args, named, nullptr, location, given_up}, binding(static_cast<Binding&>(bound)) {
    options = &binding.options;
    prepared = &binding.prepared;
  }

  absl::Status AddBoundAttributes() {
    GW_RETURN_IF_ERROR(binding.core.CheckProcess());
    GW_RETURN_IF_ERROR(CheckNames(attrs));
    if (attrs.empty()) {
      attrs = binding.attrs;
    } else if (!binding.attrs.empty()) {
      Join();
    }
    return absl::OkStatus();
  }
  [[gnu::noinline]] void Join() {
    joined.assign(attrs.begin(), attrs.end());
    joined.insert(joined.end(), binding.attrs.begin(), binding.attrs.end());
    attrs = joined;
  }
  Results Issue() {
    if (const absl::Status status = AddBoundAttributes(); !status.ok())
      return Refuse(binding.core, binding.op.key, *this, status);
    return internal::Issue(binding.core, binding.op, *this, &binding);
  }
  absl::StatusOr<Values> Run() {
    if (const absl::Status status = AddBoundAttributes(); !status.ok())
      return Annotate(status, IssuedAt(binding.op.key, location));
    return RunInTurn(binding.core, binding.op, *this);
  }

  Binding& binding;
  std::vector<Attr> joined;
};

}  // namespace
}  // namespace internal

absl::StatusOr<BoundOp> Runtime::Bind(std::string_view op, absl::Span<const Attr> attrs,
                                      const CallOptions& options) {
  const absl::StatusOr<const internal::Op*> found = internal::LookUp(*core_, op, attrs);
  if (!found.ok()) return internal::Annotate(found.status(), "cannot bind ", op);
  if (options.device) GW_RETURN_IF_ERROR(core_->host.devices->Check(*options.device));
  return BoundOp(MakeRef<internal::Binding>(*core_, **found, attrs, options));
}

[[gnu::flatten]] Results Runtime::Execute(std::string_view op, absl::Span<const Value> args,
                                          absl::Span<const Attr> attrs, const CallOptions& options,
                                          Location location) {
  return internal::IssueByName(*core_, op, {args, attrs, &options, location});
}

[[gnu::flatten]] Results Runtime::Execute(std::string_view op, std::initializer_list<Value>&& args,
                                          absl::Span<const Attr> attrs, const CallOptions& options,
                                          Location location) {
  return internal::IssueByName(*core_, op,
                               {args, attrs, &options, location, /*args_given_up=*/true});
}

[[gnu::flatten]] absl::StatusOr<Values> Runtime::ExecuteSync(std::string_view op,
                                                             absl::Span<const Value> args,
                                                             absl::Span<const Attr> attrs,
                                                             const CallOptions& options,
                                                             Location location) {
  return internal::RunByName(*core_, op, {args, attrs, &options, location});
}

[[gnu::flatten]] absl::StatusOr<Values> Runtime::ExecuteSync(std::string_view op,
                                                             std::initializer_list<Value>&& args,
                                                             absl::Span<const Attr> attrs,
                                                             const CallOptions& options,
                                                             Location location) {
  return internal::RunByName(*core_, op, {args, attrs, &options, location, /*args_given_up=*/true});
}

[[gnu::flatten]] Results BoundOp::operator()(absl::Span<const Value> args,
                                             absl::Span<const Attr> named,
                                             Location location) const {
  return internal::BoundCall(*binding_, args, named, location, /*given_up=*/false).Issue();
}

[[gnu::flatten]] Results BoundOp::operator()(std::initializer_list<Value>&& args,
                                             absl::Span<const Attr> named,
                                             Location location) const {
  return internal::BoundCall(*binding_, args, named, location, /*given_up=*/true).Issue();
}

[[gnu::flatten]] absl::StatusOr<Values> BoundOp::Sync(absl::Span<const Value> args,
                                                      absl::Span<const Attr> named,
                                                      Location location) const {
  return internal::BoundCall(*binding_, args, named, location, /*given_up=*/false).Run();
}

[[gnu::flatten]] absl::StatusOr<Values> BoundOp::Sync(std::initializer_list<Value>&& args,
                                                      absl::Span<const Attr> named,
                                                      Location location) const {
  return internal::BoundCall(*binding_, args, named, location, /*given_up=*/true).Run();
}

}  // namespace gangway
