#include "registry/internal/planner.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_join.h"

namespace gangway::internal {
namespace {

// Any number of shares is cheaper than a copy, and any likely number of copies than a transfer.
constexpr int64_t kPrices[] = {1, 1'000, 100'000};

uint64_t Pack(const MemoryTraits& traits) {
  const uint32_t low = std::countr_zero(traits.address) | static_cast<uint32_t>(traits.kind) << 4 |
                       traits.compact << 6 | traits.negative_strides << 7 | traits.read_only << 8 |
                       traits.lazy << 9 | traits.host_resident << 10 | traits.owner.ordinal() << 11;
  return low | uint64_t{traits.owner.kind_number()} << 32;
}

size_t AlignmentOf(const Requirements& requirements, DType dtype) {
  return std::max<size_t>(requirements.alignment,
                          requirements.aligned_elements ? BitWidth(dtype) / 8 : 1);
}

// The requirement that keeps a type from adopting this memory, if any.
std::optional<CopyReason> Unmet(const TypeNode& type, DType dtype, const MemoryTraits& memory) {
  const Requirements& needs = type.requirements;
  if (memory.lazy) return CopyReason::kLazy;
  if (!type.Accepts(memory.kind)) return CopyReason::kMemoryKind;
  if (needs.compact && !memory.compact) return CopyReason::kStrided;
  if (!needs.negative_strides && memory.negative_strides) return CopyReason::kNegativeStrides;
  if (memory.address % AlignmentOf(needs, dtype) != 0) return CopyReason::kMisaligned;
  if (!needs.respects_read_only && memory.read_only) return CopyReason::kReadOnly;
  return std::nullopt;
}

bool Carries(const Edge& edge, DType dtype, const MemoryTraits& memory) {
  return edge.to->Holds(dtype) && edge.resolves_lazy == memory.lazy;
}

bool Leads(const Edge& edge, Device from, const MemoryTraits& memory, Device to) {
  const auto has_both = [&](Device each) {
    return edge.from->LivesOn(each) && edge.to->LivesOn(each);
  };
  const bool apart = !(edge.from->LivesOnHost() && edge.to->LivesOnHost()) &&
                     !(edge.from->LivesOnGpus() && edge.to->LivesOnGpus()) && !has_both(from) &&
                     !has_both(to);
  const bool moves = apart || edge.cost == Cost::kTransfer;
  if ((to != from) != moves || !edge.to->LivesOn(to)) return false;
  return edge.cost != Cost::kShare || !moves || to.is_host() || to == memory.owner;
}

class Search {
 public:
  Search(std::vector<Device> devices, const RouteQuery& query)
      : query_(query), devices_(std::move(devices)) {}

  Route Run(const TypeNode& from, const TypeNode& to, const MemoryTraits& traits) {
    Reach({.type = &from, .device = query_.device, .memory = traits}, 0);
    while (!frontier_.empty()) {
      const auto [price, index] = frontier_.extract(frontier_.begin()).value();
      const State state = states_[index];
      if (!visited_.emplace(state.type->id, state.device, Pack(state.memory), state.copied)
               .second) {
        continue;
      }
      if (state.type == &to && state.device == query_.to_device.value_or(state.device) &&
          (state.copied || !query_.must_copy)) {
        return Trace(index);
      }
      for (const Edge* edge : state.type->edges) Follow(*edge, state, index, price);
    }
    return NoRoute(to);
  }

 private:
  struct State {
    const TypeNode* type;
    Device device;
    MemoryTraits memory;
    bool copied = false;
    const Edge* edge = nullptr;  // that led here
    size_t previous = 0;
  };

  void Reach(const State& state, int64_t price) {
    frontier_.emplace(price, states_.size());
    states_.push_back(state);
  }

  void Follow(const Edge& edge, const State& state, size_t index, int64_t price) {
    if (!Carries(edge, query_.dtype, state.memory)) return;
    if (query_.declined != nullptr && query_.declined->contains(&edge) &&
        (!state.copied || query_.declined->at(&edge))) {
      return;
    }
    const bool shares = edge.cost == Cost::kShare;
    if (const auto unmet = shares ? Unmet(*edge.to, query_.dtype, state.memory) : std::nullopt) {
      refused_[edge.to->id] = *unmet;
      return;
    }
    for (const Device device : devices_) {
      if (!Leads(edge, state.device, state.memory, device)) continue;
      Reach({edge.to, device, shares ? state.memory : MemoryTraits::Fresh(device),
             state.copied || !shares, &edge, index},
            price + kPrices[static_cast<size_t>(edge.cost)]);
    }
  }

  std::vector<Hop> Trace(size_t index) const {
    std::vector<Hop> hops;
    for (; states_[index].edge != nullptr; index = states_[index].previous) {
      const State& state = states_[index];
      Hop hop = {state.edge, state.device, std::nullopt, nullptr};
      if (state.edge->cost != Cost::kShare) GiveReason(hop, states_[state.previous].memory, hops);
      hops.insert(hops.begin(), hop);
    }
    return hops;
  }

  void GiveReason(Hop& hop, const MemoryTraits& before, const std::vector<Hop>& later) const {
    if (hop.edge->cost == Cost::kTransfer) {
      hop.reason = before.host_resident ? CopyReason::kHostResident : CopyReason::kOtherDevice;
      return;
    }
    if (hop.edge->from != hop.edge->to) {
      hop.reason = query_.dtype == DType::kString ? CopyReason::kStrings : CopyReason::kFormat;
      if (query_.declined != nullptr) hop.reason = CopyReason::kDeclined;
      return;
    }
    for (const Hop& next : later) {
      hop.demanded_by = next.edge->to;
      hop.reason = Unmet(*next.edge->to, query_.dtype, before);
      if (hop.reason) return;
    }
    hop.demanded_by = nullptr;
    hop.reason = query_.declined != nullptr ? CopyReason::kDeclined : CopyReason::kRequested;
  }

  absl::Status NoRoute(const TypeNode& to) const {
    std::map<std::string_view, std::set<Device>> reached;
    for (const State& state : states_) reached[state.type->name].insert(state.device);
    const std::string list = absl::StrJoin(reached, ", ", [](std::string* text, const auto& entry) {
      *text += Cat(entry.first, " (", Join(entry.second, " "), ")");
    });
    std::string cause = "no conversion leads there. Register one with Registry::Add";
    if (query_.dtype == DType::kOpaque) {
      cause =
          "it has no dense form, as with a resource or a sparse, quantised or meta tensor. Use "
          "it in its own runtime's ops, or make it dense there";
    } else if (!to.Holds(query_.dtype)) {
      cause = Cat(to.name, " cannot hold ", query_.dtype, ". Cast it first");
    } else if (query_.to_device && !to.LivesOn(*query_.to_device)) {
      cause = Cat(to.name, " does not live on ", *query_.to_device, ". Choose another device");
    } else if (!to.LivesOnHost() && !to.LivesOnGpus() &&
               std::ranges::none_of(devices_, [&](Device each) { return to.LivesOn(each); })) {
      cause = "this runtime has no device for it. Add one with Runtime::AddDevice";
    } else if (!to.LivesOnHost() && to.LivesOnGpus() &&
               std::ranges::none_of(devices_, &Device::is_gpu)) {
      cause = "this runtime has no GPU. Give it one with RuntimeOptions::gpu";
    } else if (reached.contains(to.name)) {
      if (query_.must_copy) {
        cause = "a copy was asked for, and no route there makes one. Register one with Cost::kCopy";
      }
    } else if (const auto refusal = refused_.find(to.id); refusal != refused_.end()) {
      cause = Cat(to.name, " cannot share its memory (", Name(refusal->second),
                  "), and no copy on the way helps. Register one with Cost::kCopy");
    }
    return absl::NotFoundError(Cat(cause, ". It can reach: ", list));
  }

  const RouteQuery& query_;
  const std::vector<Device> devices_;
  std::vector<State> states_;
  std::set<std::pair<int64_t, size_t>> frontier_;  // price, then order of discovery
  std::set<std::tuple<uint64_t, Device, uint64_t, bool>> visited_;
  std::map<uint64_t, CopyReason> refused_;  // by type, the last requirement that barred a share
};

}  // namespace

RouteQuery::RouteQuery(const AnyTensor& tensor, const MemoryTraits& traits, TensorType to,
                       std::optional<Device> device, bool must_copy, const Declined* declined)
    : from(tensor.type().id()),
      to(to.id()),
      device(tensor.device()),
      to_device(device),
      dtype(tensor.dtype()),
      must_copy(must_copy),
      memory(Pack(traits)),
      declined(declined) {}

Route FindRoute(const Graph& graph, std::vector<Device> devices, const RouteQuery& query,
                const MemoryTraits& traits) {
  return Search(std::move(devices), query)
      .Run(*graph.Find(query.from), *graph.Find(query.to), traits);
}

bool CanTake(const Edge& edge, DType dtype, Device from, const MemoryTraits& memory, Device to) {
  return Carries(edge, dtype, memory) && Leads(edge, from, memory, to) &&
         (edge.cost != Cost::kShare || !Unmet(*edge.to, dtype, memory));
}

std::string ExplainCopy(const Hop& hop, DType dtype, const MemoryTraits& traits) {
  const auto say = [&](std::string_view cause, std::string_view alternative = "") {
    return Cat(cause, " (", Name(*hop.reason), "). Allow a copy (CopyPolicy::kIfNeeded)",
               alternative.empty() ? "" : " or ", alternative, ".");
  };
  switch (*hop.reason) {
    case CopyReason::kMisaligned: {
      const size_t alignment = AlignmentOf(hop.demanded_by->requirements, dtype);
      return say(Cat("its data is ", traits.address % alignment, " bytes past a ", alignment,
                     "-byte boundary"),
                 "allocate it aligned");
    }
    case CopyReason::kStrided:
      return say("it is not compact and row-major", "make it so");
    case CopyReason::kNegativeStrides:
      return say("it has a negative stride", "reverse it first");
    case CopyReason::kReadOnly:
      return say(Cat("it is read-only, and ", hop.demanded_by->name, " might write it"));
    case CopyReason::kMemoryKind:
      return say(Cat(hop.demanded_by->name, " cannot adopt ", Name(traits.kind), " memory"));
    case CopyReason::kLazy:
      return say("its conjugation or negation is not in its memory yet", "resolve it first");
    case CopyReason::kHostResident:
      return say("its runtime keeps it in host memory, whatever its label says");
    case CopyReason::kOtherDevice:
      return say(Cat("it would have to move to ", hop.device), "use it where it is");
    case CopyReason::kDeclined:
      return say("only a copy is left");
    default:
      return say(Cat("conversion ", hop.edge->name, " copies"));
  }
}

}  // namespace gangway::internal
