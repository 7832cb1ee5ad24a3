#include "registry/internal/router.h"

#include <algorithm>
#include <ranges>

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

absl::Status RunHop(const Hop& hop, const AnyTensor& tensor, const ConversionContext& context,
                    size_t shard, Produced& result) {
  ConversionCounters& counters = *hop.edge->counters;
  const SampledTimer timer(counters.ns, hop.reason ? 1 : SampleWeight(counters.calls, shard));
  return Guarded<absl::Status>([&] { return hop.edge->function(tensor, context, result); });
}

[[gnu::cold, gnu::noinline]] absl::Status FailedHop(const Hop& hop, const AnyTensor& source,
                                                    const absl::StatusOr<AnyTensor>& result) {
  const Edge& edge = *hop.edge;
  absl::Status cause = result.status();
  if (result.ok() && (result->device() != hop.device || result->type().id() != edge.to->id)) {
    cause = absl::InternalError(Cat("it returned ", result->type().name(), " on ", result->device(),
                                    ", not ", edge.to->name, " on ", hop.device));
  } else if (result.ok()) {
    cause = absl::InternalError(Cat("it returned ", result->Describe(),
                                    ", but a conversion must keep the dtype and the shape"));
  }
  return Annotate(cause, "conversion ", edge.name, " of ", source.Describe());
}

[[gnu::cold, gnu::noinline]] absl::Status NeverArrives(const AnyTensor& tensor, TensorType to) {
  return absl::InternalError(Cat("cannot convert ", tensor.Describe(), " to ", to.name(),
                                 ": copying it does not meet that type's requirements. "
                                 "Check that the allocator aligns to 64 bytes."));
}

bool IsPageable(const AnyTensor& tensor) {
  const DenseTensor* memory = tensor.box().memory();
  return memory != nullptr && memory->buffer()->memory_kind() == MemoryKind::kPageable;
}

// Checks and counts what a hop produced, and makes that the current tensor.
absl::Status Account(const Environment& environment, const Hop& hop, const Router::Request& request,
                     Router::Converted& current, AnyTensor&& result, size_t shard) {
  const Edge& edge = *hop.edge;
  const AnyTensor& source = current.tensor;
  if (result.device() != hop.device || result.type().id() != edge.to->id ||
      result.dtype() != source.dtype() || !SameDims(result.shape(), source.shape())) [[unlikely]] {
    return FailedHop(hop, source, result);
  }
  if (hop.reason) [[unlikely]] {
    edge.counters->RecordCopy(ReasonFor(hop, request), result.size_bytes(), request.op);
    current.copied = true;
  } else {
    edge.counters->RecordShare(result.size_bytes(), request.op, shard);
    const auto is_other = [](const AnyTensor& each) {
      return each.box().kind() == TensorBox::Kind::kOther;
    };
    if ((is_other(source) || is_other(result)) && environment.on_share &&
        !(request.for_one_op && (IsPageable(result) || IsPageable(source)))) [[unlikely]] {
      environment.on_share(source, result);
    }
  }
  current.tensor = std::move(result);
  return absl::OkStatus();
}

bool Meets(const Router::Converted& current, const Router::Request& request) {
  return current.tensor.type() == request.to && request.copy != CopyPolicy::kAlways &&
         (!request.device || current.tensor.device() == *request.device);
}

[[gnu::noinline]] absl::Status AwaitInto(Router::Converted& tensor,
                                         std::unique_ptr<Async<Router::Converted>> rest) {
  GW_ASSIGN_OR_RETURN(tensor, std::move(*rest).Await());
  return absl::OkStatus();
}

}  // namespace

Router::Request Router::RequestFor(TensorType to, const CallOptions& options) const {
  const CopyPolicy usual = environment_.allow_copies ? CopyPolicy::kIfNeeded : CopyPolicy::kNever;
  return {to, options.device, options.copy.value_or(usual)};
}

std::vector<const Edge*> Router::Edges() {
  const std::lock_guard lock(mutex_);
  const auto edges = std::views::values(graph_.edges_by_name());
  return {edges.begin(), edges.end()};
}

absl::Status Router::AddOwnType(TensorType type, const std::type_info& cpp_type,
                                const Requirements& requirements) {
  return Edit([&](Graph& graph) {
    GW_RETURN_IF_ERROR(graph.AddType(type, cpp_type, requirements));
    graph.Trust(type);
    return absl::OkStatus();
  });
}

absl::Status Router::AddConversion(std::string_view name, Cost cost, TensorType from,
                                   const std::type_info& from_class, TensorType to,
                                   const std::type_info& to_class, bool replace,
                                   ConversionFunction function) {
  const auto add = [&](Graph& graph) -> absl::Status {
    GW_ASSIGN_OR_RETURN(const TypeNode* source, graph.Declare(from, from_class));
    GW_ASSIGN_OR_RETURN(const TypeNode* destination, graph.Declare(to, to_class));
    auto& counters = environment_.ledger->Conversion(name, from.name(), to.name());
    return graph.AddEdge(
        {std::string(name), cost, source, destination, std::move(function), &counters}, replace);
  };
  // A failure declares no type, so AddType can still give it requirements.
  return Edit([&](Graph& graph) {
    const bool knew_source = graph.Find(from.id()) != nullptr;
    const bool knew_destination = graph.Find(to.id()) != nullptr;
    absl::Status status = add(graph);
    if (!status.ok() && !knew_source) graph.Forget(from);
    if (!status.ok() && !knew_destination) graph.Forget(to);
    return status;
  });
}

absl::StatusOr<absl::Span<const Hop>> Router::Plan(const AnyTensor& tensor,
                                                   const Request& request) {
  const CachedRoute* cached =
      routes_.Find(RouteQuery(tensor, tensor.box().traits(), request.to, request.device,
                              request.copy == CopyPolicy::kAlways, request.declined));
  const Route* route =
      cached != nullptr ? cached->current.load(std::memory_order_acquire) : nullptr;
  if (route == nullptr || !route->ok() || request.copy == CopyPolicy::kNever) [[unlikely]] {
    return PlanOrRefuse(tensor, request, route);
  }
  return **route;
}

[[gnu::noinline]] absl::StatusOr<absl::Span<const Hop>> Router::PlanOrRefuse(
    const AnyTensor& tensor, const Request& request, const Route* cached) {
  const MemoryTraits traits = tensor.box().traits();
  const Route* route = cached;
  const auto refuse = [&](const absl::Status& cause) {
    return Annotate(cause, "cannot convert ", tensor.Describe(), " from ", tensor.type().name(),
                    " to ", request.to.name());
  };
  if (route == nullptr) {
    const absl::StatusOr<const Route*> planned = PlanAndCache(tensor, request, traits);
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

[[gnu::cold, gnu::noinline]] absl::Status Router::Detour(const Hop& hop, const absl::Status& status,
                                                         const Converted& current,
                                                         Request& request) {
  if (hop.reason || !ReasonForDeclining(status)) return FailedHop(hop, current.tensor, status);
  Declined more = request.declined != nullptr ? *request.declined : Declined();
  more[hop.edge] = current.copied;
  {
    const std::lock_guard lock(mutex_);
    request.declined = &*declined_.insert(std::move(more)).first;
  }
  absl::Status other = Plan(current.tensor, request).status();
  if (other.ok()) return other;
  return FailedPrecondition("conversion ", hop.edge->name, " ",
                            status.message().empty() ? "declined" : status.message(), "; so ",
                            other.message());
}

[[gnu::cold, gnu::noinline]] const Declined* Router::AfterCopy(const Declined* declined) {
  Declined left = *declined;
  std::erase_if(left, [](const auto& entry) { return !entry.second; });
  const std::lock_guard lock(mutex_);
  return left.empty() ? nullptr : &*declined_.insert(std::move(left)).first;
}

std::optional<absl::StatusOr<AnyTensor>> Router::Rehearse(const Hop& hop,
                                                          const AnyTensor& tensor) const {
  const Edge& edge = *hop.edge;
  ConversionCounters uncounted;
  const ConversionContext context(environment_, {}, hop.device, uncounted, nullptr);
  if (hop.reason) {
    if (edge.to->id != kTypeOf<DenseHostTensor>.id()) return std::nullopt;
    absl::StatusOr<DenseHostTensor> blank =
        DenseHostTensor::Allocate(tensor.dtype(), tensor.shape());
    return blank.ok() ? std::optional(AnyTensor(*std::move(blank))) : std::nullopt;
  }
  // A plugin may have to wait for its device.
  if (!tensor.device().is_host() && !edge.from->is_users && !edge.to->is_users) return std::nullopt;
  Produced result;
  auto status = Guarded<absl::Status>([&] { return edge.function(tensor, context, result); });
  if (!status.ok()) return status;
  return result.ready;
}

absl::StatusOr<gangway::Plan> Router::Explain(AnyTensor tensor, Request request) {
  const auto is_unforeseen = [](const Hop& hop) {
    return !hop.reason && (hop.edge->from->is_users || hop.edge->to->is_users);
  };
  gangway::Plan plan;
  const auto add = [&](const Hop& hop) {
    plan.steps.push_back({hop.edge->name, hop.edge->from->name, hop.edge->to->name, hop.device,
                          hop.reason ? std::optional(ReasonFor(hop, request)) : std::nullopt});
  };
  for (Converted current = {std::move(tensor), false}; plan.steps.size() < kMaxHops;) {
    GW_ASSIGN_OR_RETURN(const auto hops, Plan(current.tensor, request));
    auto next = std::ranges::any_of(hops, is_unforeseen) ? Rehearse(hops.front(), current.tensor)
                                                         : std::nullopt;
    if (!next) {
      std::ranges::for_each(hops, add);
      break;
    }
    if (!next->ok()) {
      GW_RETURN_IF_ERROR(Detour(hops.front(), next->status(), current, request));
      continue;
    }
    add(hops.front());
    current.tensor = **std::move(next);
    if (!hops.front().reason) continue;
    current.copied = true;
    if (request.copy == CopyPolicy::kAlways) request.copy = CopyPolicy::kIfNeeded;
    if (request.declined != nullptr) request.declined = AfterCopy(request.declined);
  }
  return plan;
}

// Unknown names and devices are refused without being cached, which keeps the cache bounded.
[[gnu::cold, gnu::noinline]] absl::StatusOr<const Route*> Router::PlanAndCache(
    const AnyTensor& tensor, const Request& request, const MemoryTraits& traits) {
  GW_RETURN_IF_ERROR(environment_.devices->Check(tensor.device()));
  if (request.device) GW_RETURN_IF_ERROR(environment_.devices->Check(*request.device));
  const std::lock_guard lock(mutex_);
  for (const TensorType type : {tensor.type(), request.to}) {
    if (graph_.Find(type.id()) != nullptr) continue;
    return absl::NotFoundError(Cat("there is no tensor type ", type.name(),
                                   ". Load its plugin, or register a conversion for it. "
                                   "The types are: ",
                                   Join(graph_.TypeNames(), ", ")));
  }
  const RouteQuery query(tensor, traits, request.to, request.device,
                         request.copy == CopyPolicy::kAlways, request.declined);
  CachedRoute* cached = routes_.Find(query);
  if (cached == nullptr) cached = &routes_.Add([](CachedRoute& /*route*/) {}, query);
  Route route = FindRoute(graph_, environment_.devices->All(), query, traits);
  auto same = std::ranges::find(cached->versions, route);
  const Route* current =
      same != cached->versions.end() ? &*same : &cached->versions.emplace_back(std::move(route));
  cached->current.store(current, std::memory_order_release);
  return current;
}

[[gnu::noinline]] Async<Router::Converted> Router::Continue(Converted current, Request request,
                                                            const CallOptions& options,
                                                            int hops_run) {
  std::unique_ptr<Async<Converted>> rest;
  GW_RETURN_IF_ERROR(Advance(current, request, options, hops_run, rest));
  return rest ? std::move(*rest) : std::move(current);
}

absl::Status Router::ConvertNow(Converted& tensor, Request& request, const CallOptions& options) {
  if (Meets(tensor, request)) return absl::OkStatus();
  request.awaited = true;
  std::unique_ptr<Async<Converted>> rest;
  GW_RETURN_IF_ERROR(Advance(tensor, request, options, 0, rest));
  return rest ? AwaitInto(tensor, std::move(rest)) : absl::OkStatus();
}

// Plans again after every hop, so each is chosen for the tensor that it really gets.
[[gnu::flatten, gnu::noinline]] absl::Status Router::Advance(
    Converted& current, Request& request, const CallOptions& options, int hops_run,
    std::unique_ptr<Async<Converted>>& rest) {
  for (const Edge* previous = nullptr; hops_run < kMaxHops; ++hops_run) {
    if (current.copied && request.copy == CopyPolicy::kAlways) request.copy = CopyPolicy::kIfNeeded;
    if (Meets(current, request)) return absl::OkStatus();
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
    const size_t shard = ThisShard();
    const ConversionContext context(environment_, options, hop.device, *hop.edge->counters,
                                    request.op, request.awaited);
    Produced result;
    if (const absl::Status status = RunHop(hop, current.tensor, context, shard, result);
        !status.ok()) [[unlikely]] {
      GW_RETURN_IF_ERROR(Detour(hop, status, current, request));
      continue;
    }
    if (request.declined != nullptr && hop.reason) request.declined = AfterCopy(request.declined);
    if (result.pending) [[unlikely]] {
      ContinueLater(*result.pending, hops, current, request, options, hops_run, rest);
      return absl::OkStatus();
    }
    GW_RETURN_IF_ERROR(
        Account(environment_, hop, request, current, *std::move(result.ready), shard));
  }
  return NeverArrives(current.tensor, request.to);
}

[[gnu::noinline]] void Router::ContinueLater(const Async<AnyTensor>& result,
                                             absl::Span<const Hop> hops, const Converted& current,
                                             const Request& so_far, const CallOptions& options,
                                             int hops_run,
                                             std::unique_ptr<Async<Converted>>& rest) {
  Request request = so_far;
  request.to =
      TensorType(hops.back().edge->to->name);  // the caller's name may not outlive the call
  request.awaited = false;
  Promise<Converted> promise;
  Async<Converted> next = promise.async();
  result.OnReady([this, &hop = hops.front(), request, source = current,
                  promise = std::move(promise)](const absl::StatusOr<AnyTensor>& value) mutable {
    const absl::Status status =
        value.ok() ? Account(environment_, hop, request, source, AnyTensor(*value), ThisShard())
                   : FailedHop(hop, source.tensor, value);
    status.ok() ? promise.Set(std::move(source)) : promise.Set(status);
  });
  rest = std::make_unique<Async<Converted>>(
      next.Then([this, request, options, hops_run](const Converted& converted) {
        return Continue(converted, request, options, hops_run + 1);
      }));
}

}  // namespace gangway::internal
