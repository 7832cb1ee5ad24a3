#include "gangway/torch_dispatch.h"

#include "bridge/internal/front_end.h"
#include "bridge/src/dispatch/core.h"
#include "bridge/src/dispatch/interceptor.h"

namespace gangway {

namespace {

absl::StatusOr<const internal::LoadedPlugin*> FindTorch(const internal::Core& core) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  if (const internal::LoadedPlugin* torch = core.plugins.Find("torch")) return torch;
  return internal::FailedPrecondition(
      "plugin torch is not loaded. Load it with Runtime::LoadPlugin.");
}

absl::StatusOr<Device> ChooseKind(std::vector<Device> devices, std::string_view name,
                                  std::string_view kind) {
  std::erase_if(devices, [](Device each) { return !each.is_added() || each.ordinal() != 0; });
  if (devices.empty())
    return absl::NotFoundError(
        "this runtime has no device of its own. Add one with Runtime::AddDevice.");
  const auto named = std::ranges::find(devices, kind.empty() ? name : kind, &Device::kind);
  if (named != devices.end()) return *named;
  if (kind.empty() && devices.size() == 1) return devices.front();
  std::vector<std::string_view> kinds;
  std::ranges::transform(devices, std::back_inserter(kinds), &Device::kind);
  return absl::NotFoundError(
      internal::Cat("give one of this runtime's kinds as `kind`: ", internal::Join(kinds, ", ")));
}

}  // namespace

absl::Status RegisterTorchDevice(Runtime& runtime, std::string_view name, std::string_view kind,
                                 std::string (*reword)(std::string_view)) {
  internal::Core& core = FrontEnd(runtime).core();
  const auto add = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const internal::LoadedPlugin* torch, FindTorch(core));
    GW_ASSIGN_OR_RETURN(const Device first, ChooseKind(runtime.ListDevices(), name, kind));
    return internal::MakeFrameworkDevice(core, *torch, first, name, {.reword = reword});
  };
  return internal::Annotate(add(), "cannot register the PyTorch device ", name);
}

absl::StatusOr<TorchDispatch> TorchDispatch::Create(Runtime& runtime,
                                                    std::string (*reword)(std::string_view)) {
  internal::Core& core = FrontEnd(runtime).core();
  GW_ASSIGN_OR_RETURN(const internal::LoadedPlugin* torch, FindTorch(core));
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
