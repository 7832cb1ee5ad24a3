// Shorthand for passing on and building up statuses.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_STATUS_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_STATUS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gangway/async.h"
#include "text.h"

#define GW_RETURN_IF_ERROR(expression)                                         \
  do {                                                                         \
    if (absl::Status gw_status = (expression); !gw_status.ok()) [[unlikely]] { \
      return gw_status;                                                        \
    }                                                                          \
  } while (false)

#define GW_JOIN_IMPL(a, b) a##b
#define GW_JOIN(a, b) GW_JOIN_IMPL(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GW_ASSIGN_OR_RETURN(target, ...)                      \
  auto GW_JOIN(gw_result_, __LINE__) = (__VA_ARGS__);         \
  if (!GW_JOIN(gw_result_, __LINE__).ok()) [[unlikely]] {     \
    return std::move(GW_JOIN(gw_result_, __LINE__)).status(); \
  }                                                           \
  target = *std::move(GW_JOIN(gw_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace gangway::internal {

template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(Cat(parts...));
}

template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status FailedPrecondition(const Parts&... parts) {
  return absl::FailedPreconditionError(Cat(parts...));
}

// The same error, as "`context`: message".
template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status Annotate(const absl::Status& status,
                                                   const Parts&... context) {
  if (status.ok()) return status;
  return {status.code(), Cat(context..., ": ", status.message())};
}

// Calls code that may throw, such as a user's callback. `Result` can hold a status.
template <typename Result, typename Function>
Result Guarded(Function&& function) {
  try {
    return std::forward<Function>(function)();
  } catch (...) {
    return CaughtException();
  }
}

// Guarded, where there is no caller to fail: prints what `function` throws, after `what`. Returns
// whether it threw nothing.
template <typename Function>
bool GuardedInBackground(const char* what, Function&& function) {
  try {
    std::forward<Function>(function)();
    return true;
  } catch (...) {
    PrintBackgroundError(CaughtException(), what);
    return false;
  }
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_STATUS_H_
