// Tells which of a fallback op's operands and results are made of the same memory.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_ALIASES_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_ALIASES_H_

#include <algorithm>
#include <iterator>

#include "invocation.h"

namespace gangway::internal {

// The operands and the results so far, by the storages that they or their parts lie in.
class Aliases {
 public:
  struct Member {
    LegacyValue* value;
    Operand* operand;  // null for a result
  };
  using Members = absl::InlinedVector<Member, 1>;

  absl::Status Add(Member member) {
    GW_RETURN_IF_ERROR(member.value->KnowStorageId());
    const uintptr_t own = member.value->storage_id();
    if (!IsDense(member.value->dtype())) [[unlikely]] {
      GW_ASSIGN_OR_RETURN(const auto ids, StorageIds(*member.value));
      for (const uintptr_t id : ids) groups_[id].opaque.push_back(member);
      has_opaque_ = true;
    }
    if (own == 0) return absl::OkStatus();
    Group& group = groups_[own];
    if (IsDense(member.value->dtype())) group.dense.push_back(member);
    if (group.base.value == nullptr || (member.operand != nullptr && member.operand->written))
      group.base = member;
    return absl::OkStatus();
  }
  bool has_opaque() const { return has_opaque_; }

  // What `value` is an alias of, if anything: a written operand, another, or else a result.
  Member BaseOf(const LegacyValue& value) const {
    const auto group = groups_.find(value.storage_id());
    return group != groups_.end() ? group->second.base : Member{};
  }

  // Those that share memory with `value`, where one of the two is opaque.
  absl::StatusOr<Members> OpaqueKinOf(const LegacyValue& value) const {
    Members kin;
    GW_ASSIGN_OR_RETURN(const auto ids, StorageIds(value));
    for (const uintptr_t id : ids) {
      const auto group = groups_.find(id);
      if (group == groups_.end()) continue;
      std::ranges::copy(group->second.opaque, std::back_inserter(kin));
      if (!IsDense(value.dtype())) std::ranges::copy(group->second.dense, std::back_inserter(kin));
    }
    return kin;
  }

 private:
  struct Group {
    Member base{};
    Members dense;
    Members opaque;
  };

  [[gnu::noinline]] static absl::StatusOr<absl::InlinedVector<uintptr_t, 4>> StorageIds(
      const LegacyValue& value) {
    absl::InlinedVector<uintptr_t, 4> ids;
    if (value.storage_id() != 0) ids.push_back(value.storage_id());
    GW_ASSIGN_OR_RETURN(const auto parts, value.Parts());
    for (const Ref<LegacyValue>& part : parts) {
      if (part->storage_id() != 0 && std::ranges::count(ids, part->storage_id()) == 0)
        ids.push_back(part->storage_id());
    }
    return ids;
  }

  llvm::SmallDenseMap<uintptr_t, Group, 4> groups_;
  bool has_opaque_ = false;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_ALIASES_H_
