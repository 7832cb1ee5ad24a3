#include "interception.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>

#include "gpu_call.h"

namespace gangway::pytorch {
namespace {

void ParallelFor(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                 void* context) {
  auto run_grains = [&](int64_t first, int64_t last) {
    body(first * grain, std::min(last * grain, count), context);
  };
  const auto call = [](int64_t first, int64_t last, void* function) {
    (*static_cast<decltype(run_grains)*>(function))(first, last);
  };
  torch_parallel_for(0, (count + grain - 1) / grain, 1, call, &run_grains);
}

constexpr gw_front_end kFrontEnd = {ParallelFor, FindCurrentStream, AllocateOnGpu};

}  // namespace

Failure::Failure()
    : gw_error{
          [](gw_error* self, const char* text) { static_cast<Failure*>(self)->message_ = text; }} {}

void Failure::Throw(gw_code code) const {
  TORCH_CHECK_INDEX(code != GW_OUT_OF_RANGE, message_);
  TORCH_CHECK_NOT_IMPLEMENTED(code != GW_UNIMPLEMENTED, message_);
  TORCH_CHECK_WITH(OutOfMemoryError, code != GW_RESOURCE_EXHAUSTED, message_);
  TORCH_CHECK(false, message_);
}

Interception::Interception(gw_interceptor* runtime) : runtime_(*runtime) {
  runtime_.front_end = &kFrontEnd;
}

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
  if (Failure failure; !composite) {
    const std::string full_name = toString(op.operator_name());
    failure.ThrowIf(runtime_.bind(&runtime_, full_name.c_str(), &made.bound, &failure));
  }
  // What the plugin cannot do with _lazy_clone is between PyTorch and its user here.
  if (made.is_aten && name != "aten::_lazy_clone")
    made.guard = GuardFor(name.substr(name.find("::") + 2));
  return ops_.emplace(op, made).first->second;
}

}  // namespace gangway::pytorch
