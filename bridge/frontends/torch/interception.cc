#include "interception.h"

#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "bridge/internal/front_end.h"

namespace gangway::pytorch {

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
  Op made = {.is_aten = name.starts_with("aten::"), .detaches = name == "aten::detach"};
  // Autograd expands such an op before it gets here, except in inference mode.
  const bool composite = made.is_aten &&
                         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  if (!composite) made.bound = OrThrow(runtime_.Bind(toString(op.operator_name())));
  // What the plugin cannot do with _lazy_clone is between PyTorch and its user here.
  if (made.is_aten && name != "aten::_lazy_clone")
    made.guard = GuardFor(name.substr(name.find("::") + 2));
  return ops_.emplace(op, std::move(made)).first->second;
}

Ref<Stream> Interception::StreamFor(Device device, void* native) {
  Gpu* gpu = FrontEnd(runtime_).gpu();
  if (gpu == nullptr) Throw(runtime_.stream(device).status());
  const std::lock_guard lock(mutex_);
  Ref<Stream>& stream = streams_[{device, native}];
  if (!stream) stream = OrThrow(gpu->AdoptStream(device, native));
  return stream;
}

void Interception::Throw(const absl::Status& error) const {
  const std::string message = reword_ ? reword_(error.message()) : std::string(error.message());
  TORCH_CHECK_INDEX(!absl::IsOutOfRange(error), message);
  TORCH_CHECK_NOT_IMPLEMENTED(!absl::IsUnimplemented(error), message);
  TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(error), message);
  TORCH_CHECK(false, message);
}

}  // namespace gangway::pytorch
