// Failures. Inside a plugin they may be exceptions, and Guarded keeps them from crossing the ABI.
#ifndef GANGWAY_SDK_ERROR_H_
#define GANGWAY_SDK_ERROR_H_

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "gangway/plugin_abi.h"

namespace gangway::sdk {

class Error : public std::runtime_error {
 public:
  Error(gw_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  gw_code code() const { return code_; }

 private:
  gw_code code_;
};

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Give the cause and the remedy. Gangway adds the op, the tensors and the caller's source location.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(gw_code code, const Parts&... parts) {
  throw Error(code, Cat(parts...));
}

// Describes the exception that is being handled.
inline gw_code ReportException(gw_error* error) noexcept {
  try {
    throw;
  } catch (const Error& failure) {
    error->set(error, failure.what());
    return failure.code();
  } catch (const std::bad_alloc&) {
    error->set(error, "out of host memory");
    return GW_RESOURCE_EXHAUSTED;
  } catch (const std::exception& failure) {
    error->set(error, failure.what());
  } catch (...) {
    error->set(error, "the framework threw something other than a std::exception");
  }
  return GW_UNKNOWN;
}

// Runs the body of an ABI function, which returns nothing or an absl::Status. Give it a `kReport`
// of your own to tell your framework's exceptions apart.
template <gw_code (*kReport)(gw_error*) noexcept = ReportException, typename Body>
gw_code Guarded(gw_error* error, const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else if (const auto status = body(); !status.ok()) [[unlikely]] {
      error->set(error, std::string(status.message()).c_str());
      return status.raw_code();
    }
    return GW_OK;
  } catch (...) {
    return kReport(error);
  }
}

// For a function that has no way to report a failure, such as `list_ops`.
template <typename Body>
void Guarded(const Body& body) noexcept {
  gw_error ignored = {[](gw_error* /*self*/, const char* /*message*/) {}};
  Guarded(&ignored, body);
}

}  // namespace gangway::sdk

#endif  // GANGWAY_SDK_ERROR_H_
