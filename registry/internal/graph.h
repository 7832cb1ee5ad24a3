// The registered types and conversions. Not thread-safe.
#ifndef GANGWAY_REGISTRY_INTERNAL_GRAPH_H_
#define GANGWAY_REGISTRY_INTERNAL_GRAPH_H_

#include <deque>
#include <map>
#include <string>
#include <typeinfo>
#include <vector>

#include "gangway/registry.h"
#include "ledger.h"

namespace gangway::internal {

struct Edge;

struct TypeNode {
  bool Accepts(MemoryKind kind) const;
  bool Holds(DType dtype) const;
  bool LivesOnHost() const;
  bool LivesOnGpus() const;
  bool TakesDeviceMemory() const;
  bool LivesOn(Device device) const;

  std::string name;
  uint64_t id;
  const std::type_info* cpp_type;
  Requirements requirements;
  bool is_users = true;            // false for Gangway's own types and its plugins'
  std::vector<const Edge*> edges;  // out of this type, by name, so that ties break the same way
};

// Never changed or destroyed while the graph lives, since a running conversion may refer to it.
struct Edge {
  std::string name;
  Cost cost;
  const TypeNode* from;
  const TypeNode* to;
  ConversionFunction function;
  ConversionCounters* counters;
  bool resolves_lazy = false;  // a lazy tensor can take only such an edge, and no other tensor can
};

// Every dtype that a dense tensor can hold.
std::vector<DType> DenseDTypes();

class Graph {
 public:
  absl::Status AddType(TensorType type, const std::type_info& cpp_type,
                       const Requirements& requirements);
  // The type's node, made with the default requirements if it is new.
  absl::StatusOr<const TypeNode*> Declare(TensorType type, const std::type_info& cpp_type);
  absl::Status AddEdge(Edge edge, bool replace);
  // Takes back a type that no edge has ever referred to.
  void Forget(TensorType type) { types_.erase(type.id()); }

  // Says that the type's layouts, and what its conversions will do, can be foreseen.
  void Trust(TensorType type) { types_.at(type.id()).is_users = false; }

  // For a type whose requirements list its devices.
  void AddDevice(TensorType type, Device device) {
    types_.at(type.id()).requirements.devices->push_back(device);
  }

  const TypeNode* Find(uint64_t id) const;
  std::vector<std::string_view> TypeNames() const;
  const std::map<std::string_view, const Edge*>& edges_by_name() const { return edges_by_name_; }

 private:
  std::map<uint64_t, TypeNode> types_;
  std::deque<Edge> edges_;
  std::map<std::string_view, const Edge*> edges_by_name_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_GRAPH_H_
