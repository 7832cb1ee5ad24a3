#include "gangway/torch_dispatch.h"

#include "bridge/internal/front_end.h"
#include "bridge/src/dispatch/core.h"
#include "bridge/src/dispatch/interceptor.h"

namespace gangway {

absl::StatusOr<TorchDispatch> TorchDispatch::Create(Runtime& runtime,
                                                    std::string (*reword)(std::string_view)) {
  internal::Core& core = FrontEnd(runtime).core();
  GW_RETURN_IF_ERROR(core.CheckProcess());
  const internal::LoadedPlugin* torch = core.plugins.Find("torch");
  if (torch == nullptr)
    return internal::FailedPrecondition(
        "plugin torch is not loaded. Load it with Runtime::LoadPlugin.");
  auto interceptor = internal::Interceptor::Create(core, *torch->plugin, {.reword = reword});
  if (!interceptor.ok())
    return internal::Annotate(interceptor.status(), "cannot intercept ATen ops");
  return TorchDispatch(*std::move(interceptor));
}

TorchDispatch::Scope::Scope(const TorchDispatch& dispatch)
    : interceptor_(dispatch.interceptor_), outer_(interceptor_->Enter()) {}

TorchDispatch::Scope::~Scope() { interceptor_->Leave(outer_); }

std::string_view TorchDispatch::key() const { return interceptor_->key(); }

}  // namespace gangway
