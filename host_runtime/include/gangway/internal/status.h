// Shorthand for passing on and building up statuses.
#ifndef GANGWAY_INTERNAL_STATUS_H_
#define GANGWAY_INTERNAL_STATUS_H_

#include <cstdio>
#include <exception>
#include <new>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gangway/internal/text.h"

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

// The error for the exception that is being handled.
[[gnu::cold, gnu::noinline]] inline absl::Status CaughtException() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& exception) {
    return absl::UnknownError(Cat("a callback threw: ", exception.what()));
  } catch (...) {
    return absl::UnknownError("a callback threw something other than a std::exception");
  }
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

// For an error that has no caller to go to.
[[gnu::cold, gnu::noinline]] inline void PrintBackgroundError(const absl::Status& error) {
  std::fprintf(stderr, "gangway: %s\n", error.ToString().c_str());
}

// Guarded, where there is no caller to fail: prints what `function` throws, after `what`. Returns
// whether it threw nothing.
template <typename Function>
bool GuardedInBackground(const char* what, Function&& function) {
  const auto status = Guarded<absl::Status>([&] {
    std::forward<Function>(function)();
    return absl::OkStatus();
  });
  if (!status.ok()) [[unlikely]] {
    PrintBackgroundError(Annotate(status, what));
  }
  return status.ok();
}

}  // namespace gangway::internal

#endif  // GANGWAY_INTERNAL_STATUS_H_
