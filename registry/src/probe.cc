#include "registry/internal/probe.h"

#include <vector>

#include "registry/internal/router.h"

namespace gangway {

absl::StatusOr<ConversionProbe> ConversionProbe::Find(Registry& registry, std::string_view name) {
  std::vector<std::string_view> names;
  for (const internal::Edge* edge : registry.router().Edges()) {
    if (edge->name == name) return ConversionProbe{*edge, registry.router().environment()};
    names.emplace_back(edge->name);
  }
  return absl::NotFoundError(
      internal::Cat("there is none. The conversions are: ", internal::Join(names, ", ")));
}

bool ConversionProbe::ComesFrom(Device device) const { return edge.from->LivesOn(device); }

bool ConversionProbe::GoesTo(Device device) const { return edge.to->LivesOn(device); }

bool ConversionProbe::Takes(const AnyTensor& source, Device to) const {
  return CanTake(edge, source.dtype(), source.device(), source.box().traits(), to);
}

absl::StatusOr<Ref<Allocator>> ConversionProbe::AllocatorOf(Device device) const {
  GW_ASSIGN_OR_RETURN(auto resources, environment.devices->Get(device));
  return std::move(resources.allocator);
}

absl::StatusOr<AnyTensor> ConversionProbe::Call(const AnyTensor& source, Device to,
                                                Ref<Allocator> allocator) const {
  const ConversionContext context(environment, {.allocator = std::move(allocator)}, to,
                                  *edge.counters, nullptr);
  internal::Produced result;
  GW_RETURN_IF_ERROR(
      internal::Guarded<absl::Status>([&] { return edge.function(source, context, result); }));
  return result.pending ? result.pending->Await() : *std::move(result.ready);
}

}  // namespace gangway
