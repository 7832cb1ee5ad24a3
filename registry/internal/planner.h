// Finds the cheapest route over (type, device) pairs. The search also tracks what is known of the
// memory, so a share whose requirement fails is simply not an edge, and the copy that opens it up
// falls out of the same search.
#ifndef GANGWAY_REGISTRY_INTERNAL_PLANNER_H_
#define GANGWAY_REGISTRY_INTERNAL_PLANNER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "graph.h"

namespace gangway::internal {

// The shares that have declined a tensor on its way, each with whether that was a copy already. If
// not, it is offered the copy.
using Declined = std::map<const Edge*, bool>;

// All that a route depends on, and so the key that it is cached by.
struct RouteQuery {
  RouteQuery(const AnyTensor& tensor, const MemoryTraits& traits, TensorType to,
             std::optional<Device> device, bool must_copy, const Declined* declined);

  bool operator==(const RouteQuery&) const = default;
  // The ids of the types are hashes already.
  size_t Hash() const {
    const uint64_t rest = memory << 8 | static_cast<uint64_t>(dtype);
    return (from + 3 * to + rest + (static_cast<uint64_t>(device.ordinal()) << 40)) *
               0x9e3779b97f4a7c15 >>
           32;
  }

  uint64_t from;
  uint64_t to;
  Device device;
  std::optional<Device> to_device;
  DType dtype;
  bool must_copy;
  uint64_t memory;  // the traits, packed, with the address reduced to its alignment
  const Declined* declined;
};

struct Hop {
  bool operator==(const Hop&) const = default;

  const Edge* edge;
  Device device;                     // of its result
  std::optional<CopyReason> reason;  // set if it copies
  const TypeNode* demanded_by;       // the type whose requirement is the reason, or null
};

// No hops means that the tensor is already what was asked for.
using Route = absl::StatusOr<std::vector<Hop>>;

Route FindRoute(const Graph& graph, std::vector<Device> devices, const RouteQuery& query,
                const MemoryTraits& traits);

// Whether a route may give a tensor like this to `edge`, for a result on `to`.
bool CanTake(const Edge& edge, DType dtype, Device from, const MemoryTraits& memory, Device to);

// Why `hop` cannot share a tensor like this, and what to do about it.
std::string ExplainCopy(const Hop& hop, DType dtype, const MemoryTraits& traits);

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_PLANNER_H_
