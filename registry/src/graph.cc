#include "registry/internal/graph.h"

#include <algorithm>
#include <bit>

namespace gangway::internal {

std::vector<DType> DenseDTypes() {
  std::vector<DType> dtypes;
  std::ranges::copy_if(AllDTypes(), std::back_inserter(dtypes), IsDense);
  return dtypes;
}

bool TypeNode::Accepts(MemoryKind kind) const {
  return std::ranges::count(requirements.memory_kinds, kind) != 0;
}

bool TypeNode::Holds(DType dtype) const {
  return !requirements.dtypes || std::ranges::count(*requirements.dtypes, dtype) != 0;
}

bool TypeNode::LivesOnHost() const {
  return Accepts(MemoryKind::kPageable) || Accepts(MemoryKind::kPinned);
}

bool TypeNode::LivesOnGpus() const {
  const auto& listed = requirements.devices;
  return TakesDeviceMemory() && !(listed && std::ranges::all_of(*listed, &Device::is_added));
}

bool TypeNode::TakesDeviceMemory() const {
  return Accepts(MemoryKind::kDevice) || (Accepts(MemoryKind::kManaged) && !LivesOnHost());
}

bool TypeNode::LivesOn(Device device) const {
  const auto& listed = requirements.devices;
  if (listed ? std::ranges::count(*listed, device) == 0 : device.is_added()) return false;
  return device.is_host() ? LivesOnHost() : TakesDeviceMemory();
}

absl::Status Graph::AddType(TensorType type, const std::type_info& cpp_type,
                            const Requirements& requirements) {
  if (type.name().empty()) return InvalidArgument("a tensor type needs a name");
  if (!std::has_single_bit(requirements.alignment) ||
      requirements.alignment > Allocator::kAlignment) {
    return InvalidArgument("tensor type ", type.name(), " asks for an alignment of ",
                           requirements.alignment, ". Give a power of two, up to ",
                           Allocator::kAlignment, ".");
  }
  if (requirements.memory_kinds.empty()) {
    return InvalidArgument("tensor type ", type.name(), " accepts no kind of memory");
  }
  if (const TypeNode* old = Find(type.id())) {
    return absl::AlreadyExistsError(Cat("there is already a tensor type ", old->name,
                                        ". Add a type once, before its conversions."));
  }
  types_[type.id()] = {std::string(type.name()), type.id(), &cpp_type, requirements};
  return absl::OkStatus();
}

absl::StatusOr<const TypeNode*> Graph::Declare(TensorType type, const std::type_info& cpp_type) {
  if (Find(type.id()) == nullptr) GW_RETURN_IF_ERROR(AddType(type, cpp_type, {}));
  const TypeNode* node = Find(type.id());
  if (*node->cpp_type != cpp_type || node->name != type.name()) {
    return absl::AlreadyExistsError(Cat("tensor type ", type.name(),
                                        " clashes with another class, registered as ", node->name,
                                        ". Give each class its own kTypeName."));
  }
  return node;
}

absl::Status Graph::AddEdge(Edge edge, bool replace) {
  if (edge.name.empty()) return InvalidArgument("a conversion needs a name");
  std::vector<const Edge*>& siblings = types_.at(edge.from->id).edges;
  std::vector<const Edge*> clashes;
  if (auto named = edges_by_name_.find(edge.name); named != edges_by_name_.end()) {
    clashes.push_back(named->second);
  }
  std::ranges::copy_if(siblings, std::back_inserter(clashes), [&](const Edge* old) {
    return old->to == edge.to && old->cost == edge.cost;
  });
  for (const Edge* old : clashes) {
    if (!replace) {
      return absl::AlreadyExistsError(Cat("conversion ", edge.name, " duplicates ", old->name,
                                          ", from ", old->from->name, " to ", old->to->name,
                                          ". Set ConversionOptions::replace to take its place."));
    }
    edges_by_name_.erase(old->name);
    std::erase(types_.at(old->from->id).edges, old);
  }
  const Edge& added = edges_.emplace_back(std::move(edge));
  edges_by_name_[added.name] = &added;
  siblings.insert(std::ranges::upper_bound(siblings, added.name, {}, &Edge::name), &added);
  return absl::OkStatus();
}

const TypeNode* Graph::Find(uint64_t id) const {
  const auto found = types_.find(id);
  return found != types_.end() ? &found->second : nullptr;
}

std::vector<std::string_view> Graph::TypeNames() const {
  std::vector<std::string_view> names;
  names.reserve(types_.size());
  for (const auto& [id, node] : types_) names.emplace_back(node.name);
  std::ranges::sort(names);
  return names;
}

}  // namespace gangway::internal
