// Lets the testing library call one conversion directly, as the router would.
#ifndef GANGWAY_REGISTRY_INTERNAL_PROBE_H_
#define GANGWAY_REGISTRY_INTERNAL_PROBE_H_

#include <string_view>

#include "environment.h"
#include "graph.h"

namespace gangway {

// Valid while its registry lives. Thread-safe.
class ConversionProbe {
 public:
  // kNotFound lists the names that there are.
  static absl::StatusOr<ConversionProbe> Find(Registry& registry, std::string_view name);

  // Whether its source's type, and its result's, can be on that device.
  bool ComesFrom(Device device) const;
  bool GoesTo(Device device) const;
  // Whether the planner might give it this tensor, to convert to that device.
  bool Takes(const AnyTensor& source, Device to) const;
  // The usual one, of a device that is not the host.
  absl::StatusOr<Ref<Allocator>> AllocatorOf(Device device) const;
  // Calls the function itself, with no route before it.
  absl::StatusOr<AnyTensor> Call(const AnyTensor& source, Device to,
                                 Ref<Allocator> allocator) const;

  const internal::Edge& edge;
  const internal::Environment& environment;
};

}  // namespace gangway

#endif  // GANGWAY_REGISTRY_INTERNAL_PROBE_H_
