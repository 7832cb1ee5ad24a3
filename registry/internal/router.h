// The registry's engine: it caches planned routes and runs them.
#ifndef GANGWAY_REGISTRY_INTERNAL_ROUTER_H_
#define GANGWAY_REGISTRY_INTERNAL_ROUTER_H_

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "environment.h"
#include "graph.h"
#include "planner.h"
#include "published_map.h"

namespace gangway::internal {

class Router {
 public:
  struct Request {
    TensorType to;
    std::optional<Device> device;
    CopyPolicy copy;
    // The op that the conversion is for, and what to call a transfer that it causes.
    OpCounters* op = nullptr;
    std::optional<CopyReason> transfer_reason;
    // What to call the copy that CopyPolicy::kAlways causes.
    CopyReason always_reason = CopyReason::kRequested;
    bool awaited = false;  // the thread that asks will block for the result
    // The result is for one op. If it shares ordinary host memory, Environment::on_share is not
    // told.
    bool for_one_op = false;
    const Declined* declined = nullptr;
  };
  struct Converted {
    AnyTensor tensor;
    bool copied;
  };

  explicit Router(Environment environment) : environment_(std::move(environment)) {}

  const Environment& environment() const { return environment_; }
  Request RequestFor(TensorType to, const CallOptions& options) const;

  // Calls `edit(Graph&)` under the lock, and forgets the cached routes.
  template <typename Editor>
  absl::Status Edit(Editor edit) {
    const std::lock_guard lock(mutex_);
    routes_.ForEach([](CachedRoute& cached) { cached.current.store(nullptr); });
    return edit(graph_);
  }

  // In order of name.
  std::vector<const Edge*> Edges();
  // Adds one of Gangway's own types, or a plugin's.
  absl::Status AddOwnType(TensorType type, const std::type_info& cpp_type,
                          const Requirements& requirements);
  // Registry::Add, for types that are named at run time.
  absl::Status AddConversion(std::string_view name, Cost cost, TensorType from,
                             const std::type_info& from_class, TensorType to,
                             const std::type_info& to_class, bool replace,
                             ConversionFunction function);

  // The route that the request allows. Takes no lock if one like it has been planned before.
  absl::StatusOr<absl::Span<const Hop>> Plan(const AnyTensor& tensor, const Request& request);
  absl::StatusOr<gangway::Plan> Explain(AnyTensor tensor, Request request);
  // Only the stream and the allocator are taken from `options`.
  Async<Converted> Convert(AnyTensor tensor, Request request, const CallOptions& options) {
    return Continue({std::move(tensor), false}, request, options, 0);
  }
  // The same in place, for a caller who waits for it on this thread. It uses `request` up.
  absl::Status ConvertNow(Converted& tensor, Request& request, const CallOptions& options);

 private:
  struct CachedRoute {
    explicit CachedRoute(const RouteQuery& key) : key(key) {}

    const RouteQuery key;
    std::atomic<const Route*> current{nullptr};
    std::deque<Route> versions;  // a reader may still hold an earlier one
  };

  absl::StatusOr<const Route*> PlanAndCache(const AnyTensor& tensor, const Request& request,
                                            const MemoryTraits& traits);
  // The rest of Plan, for a route that is not cached, is an error, or may not copy.
  absl::StatusOr<absl::Span<const Hop>> PlanOrRefuse(const AnyTensor& tensor,
                                                     const Request& request, const Route* cached);
  // If `status` is a share's refusal of `current`, has the request take another route. Else, or if
  // there is none, gives the error.
  absl::Status Detour(const Hop& hop, const absl::Status& status, const Converted& current,
                      Request& request);
  // For the tensor that a copy has made, which a share that declined its source may yet take.
  const Declined* AfterCopy(const Declined* declined);
  // What the hop would give, as far as that shows without a copy or a wait. Nothing if it does not.
  std::optional<absl::StatusOr<AnyTensor>> Rehearse(const Hop& hop, const AnyTensor& tensor) const;
  // Runs hops on this thread until it is done, or one is pending. Then `rest` gives the result.
  absl::Status Advance(Converted& current, Request& request, const CallOptions& options,
                       int hops_run, std::unique_ptr<Async<Converted>>& rest);
  Async<Converted> Continue(Converted current, Request request, const CallOptions& options,
                            int hops_run);
  // Goes on once the first of `hops` has given its `result`.
  void ContinueLater(const Async<AnyTensor>& result, absl::Span<const Hop> hops,
                     const Converted& current, const Request& so_far, const CallOptions& options,
                     int hops_run, std::unique_ptr<Async<Converted>>& rest);

  const Environment environment_;
  std::mutex mutex_;
  Graph graph_;
  PublishedMap<CachedRoute> routes_;
  std::set<Declined> declined_;  // each set once, so that a route's key can be its address
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_ROUTER_H_
