#include "interception.h"

#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "bridge/plugins/torch/dispatch.h"
#include "bridge/plugins/torch/op.h"

namespace gangway::pytorch {

Failure::Failure()
    : gw_error{
          [](gw_error* self, const char* text) { static_cast<Failure*>(self)->message_ = text; }} {}

void Failure::Throw(gw_code code) const {
  TORCH_CHECK_INDEX(code != GW_OUT_OF_RANGE, message_);
  TORCH_CHECK_NOT_IMPLEMENTED(code != GW_UNIMPLEMENTED, message_);
  TORCH_CHECK_WITH(OutOfMemoryError, code != GW_RESOURCE_EXHAUSTED, message_);
  TORCH_CHECK(false, message_);
}

}  // namespace gangway::pytorch

using gangway::pytorch::Interception;

uint64_t Interception::NextId() {
  static std::atomic<uint64_t> last{0};
  return ++last;
}

const Interception::Op& Interception::Find(const c10::OperatorHandle& op) {
  thread_local struct {
    uint64_t owner = 0;
    ska::flat_hash_map<c10::OperatorHandle, const Op*> ops;
  } seen;
  if (std::exchange(seen.owner, id_) != id_) seen.ops.clear();
  const auto found = seen.ops.find(op);
  if (found != seen.ops.end()) [[likely]] {
    return *found->second;
  }
  const Op& shared = FindShared(op);
  seen.ops.emplace(op, &shared);
  return shared;
}

[[gnu::noinline]] const Interception::Op& Interception::FindShared(const c10::OperatorHandle& op) {
  const std::lock_guard lock(mutex_);
  if (const auto found = ops_.find(op); found != ops_.end()) return found->second;
  std::string_view name = op.schema().name();
  Op made = {.is_aten = name.starts_with("aten::")};
  if (gangway::pytorch::Failure failure; !gangway::pytorch::IsComposite(op)) {
    const std::string full_name = toString(op.operator_name());
    failure.ThrowIf(runtime_.bind(&runtime_, full_name.c_str(), &made.bound, &failure));
    uint32_t flags = 0;
    made.digest = gangway::pytorch::FindOp(full_name.c_str(), &flags);
  }
  // What the plugin cannot do with _lazy_clone is between PyTorch and its user here.
  if (made.is_aten && name != "aten::_lazy_clone")
    made.guard = gangway::pytorch::GuardFor(name.substr(name.find("::") + 2));
  return ops_.emplace(op, made).first->second;
}
