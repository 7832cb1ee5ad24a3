#include "router.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace gangway::internal {
namespace {

// A conversion that does not deliver what the planner expects could otherwise be tried for ever.
constexpr int kMaxHops = 4096;

// What to call the copy that a hop makes.
CopyReason ReasonFor(const Hop& hop, const Router::Request& request) {
  CopyReason reason = *hop.reason;
  if (reason == CopyReason::kRequested) reason = request.always_reason;
  return reason == CopyReason::kOtherDevice ? request.transfer_reason.value_or(reason) : reason;
}

[[gnu::cold, gnu::noinline]] void NoteHop(TraceSpan& span, const Hop& hop,
                                          const Router::Request& request, const AnyTensor& tensor) {
  span.Note("tensor", tensor.Describe());
  span.Note("bytes", tensor.size_bytes());
  if (hop.reason) span.Note("reason", Name(ReasonFor(hop, request)));
}

Async<AnyTensor> RunHop(const Hop& hop, const AnyTensor& tensor, const ConversionContext& context) {
  const auto call = [&] { return hop.edge->function(tensor, context); };
  if (!hop.reason) {
    const SampledTimer timer(hop.edge->counters->calls, hop.edge->counters->ns);
    return Guarded<Async<AnyTensor>>(call);
  }
  const Stopwatch stopwatch;
  auto result = Guarded<Async<AnyTensor>>(call);
  hop.edge->counters->ns.Add(stopwatch.ElapsedNs());
  return result;
}

// Checks and counts what a hop produced.
absl::StatusOr<Router::Converted> Account(const Environment& environment, const Hop& hop,
                                          const Router::Request& request,
                                          const Router::Converted& source,
                                          absl::StatusOr<AnyTensor> result) {
  const Edge& edge = *hop.edge;
  if (result.ok() && (result->device() != hop.device || result->type().id() != edge.to->id)) {
    result = absl::InternalError(absl::StrCat("it returned ", result->type().name(), " on ",
                                              result->device(), ", not ", edge.to->name, " on ",
                                              hop.device));
  }
  if (result.ok() &&
      (result->dtype() != source.tensor.dtype() || result->shape() != source.tensor.shape())) {
    result =
        absl::InternalError(absl::StrCat("it returned ", result->Describe(),
                                         ", but a conversion must keep the dtype and the shape"));
  }
  if (!result.ok()) {
    return Annotate(result.status(), "conversion ", edge.name, " of ", source.tensor.Describe());
  }
  if (!hop.reason) {
    edge.counters->RecordShare(result->size_bytes(), request.op);
    if (environment.on_share) environment.on_share(source.tensor, *result);
  } else {
    edge.counters->RecordCopy(ReasonFor(hop, request), result->size_bytes(), request.op);
  }
  return Router::Converted{*std::move(result), source.copied || hop.reason};
}

}  // namespace

Router::Request Router::RequestFor(TensorType to, const CallOptions& options) const {
  const CopyPolicy usual = environment_.allow_copies ? CopyPolicy::kIfNeeded : CopyPolicy::kNever;
  return {to, options.device, options.copy.value_or(usual)};
}

absl::StatusOr<absl::Span<const Hop>> Router::Plan(const AnyTensor& tensor,
                                                   const Request& request) {
  const MemoryTraits traits = tensor.box().traits();
  const RouteQuery query(tensor, traits, request.to, request.device,
                         request.copy == CopyPolicy::kAlways);
  const CachedRoute* cached = routes_.Find(query);
  const Route* route =
      cached != nullptr ? cached->current.load(std::memory_order_acquire) : nullptr;
  const auto refuse = [&](const absl::Status& cause) {
    return Annotate(cause, "cannot convert ", tensor.Describe(), " from ", tensor.type().name(),
                    " to ", request.to.name());
  };
  if (route == nullptr) {
    const absl::StatusOr<const Route*> planned = PlanAndCache(tensor, request, query, traits);
    if (!planned.ok()) return refuse(planned.status());
    route = *planned;
  }
  if (!route->ok()) return refuse(route->status());
  if (request.copy == CopyPolicy::kNever) {
    for (const Hop& hop : **route) {
      if (!hop.reason) continue;
      return FailedPrecondition("cannot share ", tensor.Describe(), " with ", request.to.name(),
                                ": ", ExplainCopy(hop, tensor.dtype(), traits));
    }
  }
  return **route;
}

absl::StatusOr<gangway::Plan> Router::Explain(const AnyTensor& tensor, const Request& request) {
  GW_ASSIGN_OR_RETURN(const auto hops, Plan(tensor, request));
  gangway::Plan plan;
  for (const Hop& hop : hops) {
    plan.steps.push_back({hop.edge->name, hop.edge->from->name, hop.edge->to->name, hop.device,
                          hop.reason ? std::optional(ReasonFor(hop, request)) : std::nullopt});
  }
  return plan;
}

// Unknown names and devices are refused without being cached, which keeps the cache bounded.
[[gnu::cold, gnu::noinline]] absl::StatusOr<const Route*> Router::PlanAndCache(
    const AnyTensor& tensor, const Request& request, const RouteQuery& query,
    const MemoryTraits& traits) {
  GW_RETURN_IF_ERROR(environment_.Check(tensor.device()));
  if (request.device) GW_RETURN_IF_ERROR(environment_.Check(*request.device));
  const std::lock_guard lock(mutex_);
  for (const TensorType type : {tensor.type(), request.to}) {
    if (graph_.Find(type.id()) != nullptr) continue;
    return absl::NotFoundError(absl::StrCat("there is no tensor type ", type.name(),
                                            ". Load its plugin, or register a conversion for it. "
                                            "The types are: ",
                                            absl::StrJoin(graph_.TypeNames(), ", ")));
  }
  CachedRoute* cached = routes_.Find(query);
  if (cached == nullptr) cached = &routes_.Add(query);
  Route route = FindRoute(graph_, environment_.num_gpus, query, traits);
  auto same = std::ranges::find(cached->versions, route);
  const Route* current =
      same != cached->versions.end() ? &*same : &cached->versions.emplace_back(std::move(route));
  cached->current.store(current, std::memory_order_release);
  return current;
}

// Plans again after every hop, so each is chosen for the tensor that it really gets.
Async<Router::Converted> Router::Continue(Converted current, Request request,
                                          const CallOptions& options, int hops_run) {
  for (const Edge* previous = nullptr; hops_run < kMaxHops; ++hops_run) {
    if (current.copied && request.copy == CopyPolicy::kAlways) request.copy = CopyPolicy::kIfNeeded;
    if (current.tensor.type() == request.to && request.copy != CopyPolicy::kAlways &&
        current.tensor.device() == request.device.value_or(current.tensor.device())) {
      return current;
    }
    GW_ASSIGN_OR_RETURN(const absl::Span<const Hop> hops, Plan(current.tensor, request));
    const Hop& hop = hops.front();
    // A second copy would be no better than the first.
    if (std::exchange(previous, hop.edge) == hop.edge && hop.edge->cost == Cost::kCopy) break;
    // Only the source knows that it is host-resident, and it is gone by the time of the upload.
    if (hops.size() > 1 && std::ranges::count(hops, CopyReason::kHostResident, &Hop::reason) != 0) {
      request.transfer_reason = CopyReason::kHostResident;
    }

    TraceSpan span(environment_.tracer,
                   hop.reason ? TraceCategory::kCopy : TraceCategory::kConversion, hop.edge->name);
    if (span.recording()) NoteHop(span, hop, request, current.tensor);
    Async<AnyTensor> result =
        RunHop(hop, current.tensor,
               ConversionContext(environment_, options, hop.device, *hop.edge->counters, request.op,
                                 request.awaited));
    if (!result.IsReady()) [[unlikely]] {
      return ContinueLater(result, hops, std::move(current), request, options, hops_run);
    }
    GW_ASSIGN_OR_RETURN(current,
                        Account(environment_, hop, request, current, std::move(result).Await()));
  }
  return absl::InternalError(absl::StrCat("cannot convert ", current.tensor.Describe(), " to ",
                                          request.to.name(),
                                          ": copying it does not meet that type's requirements. "
                                          "Check that the allocator aligns to 64 bytes."));
}

Async<Router::Converted> Router::ContinueLater(const Async<AnyTensor>& result,
                                               absl::Span<const Hop> hops, Converted source,
                                               Request request, const CallOptions& options,
                                               int hops_run) {
  request.to =
      TensorType(hops.back().edge->to->name);  // the caller's name may not outlive the call
  request.awaited = false;
  Promise<Converted> promise;
  Async<Converted> next = promise.async();
  result.OnReady([this, &hop = hops.front(), request, source = std::move(source),
                  promise = std::move(promise)](const absl::StatusOr<AnyTensor>& value) mutable {
    promise.Set(Account(environment_, hop, request, source, value));
  });
  return next.Then([this, request, options, hops_run](const Converted& converted) {
    return Continue(converted, request, options, hops_run + 1);
  });
}

}  // namespace gangway::internal
