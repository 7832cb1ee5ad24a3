// Conversions of handles, in order with the ops.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_CONVERT_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_CONVERT_H_

#include "bridge/src/legacy/legacy_value.h"
#include "services.h"

namespace gangway::internal {

// Router::Convert and ConvertNow, for a tensor that may come from another runtime's instance of a
// plugin.
Async<Router::Converted> Convert(Services& services, AnyTensor tensor,
                                 const Router::Request& request, const CallOptions& options);
absl::Status ConvertNow(Services& services, Router::Converted& tensor, Router::Request& request,
                        const CallOptions& options);
// ConvertNow, for a result that goes to the caller. See CallOptions::eager.
absl::Status ConvertForCaller(Services& services, Router::Converted& tensor,
                              Router::Request& request, const CallOptions& options);

// The handle's value as task `number` sees it.
absl::StatusOr<AnyTensor> ValueOf(const TensorHandle& handle, uint64_t number);

// WithTensor, for a handle that is pending or has failed.
absl::Status WithTensorInTurn(Services& services, const TensorHandle& handle, Access access,
                              absl::FunctionRef<absl::Status(AnyTensor)> use);

// Waits until `access` to the handle is in order, and calls `use` with its value on this thread.
template <typename Use>
absl::Status WithTensor(Services& services, const TensorHandle& handle, Access access, Use use) {
  GW_RETURN_IF_ERROR(services.CheckProcess());
  services.user_memory.BeforeUse(handle);
  Ref<TensorBox> value = handle.state().TryGet(access);
  if (!value || MayHaveChanged(*value)) [[unlikely]] {
    value = nullptr;
    return WithTensorInTurn(services, handle, access, use);
  }
  return use(AnyTensor(std::move(value)));
}

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_CONVERT_H_
