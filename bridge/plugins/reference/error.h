// Failures. Inside the plugin they are exceptions, and Guarded keeps them from crossing the ABI.
#ifndef GANGWAY_BRIDGE_PLUGINS_REFERENCE_ERROR_H_
#define GANGWAY_BRIDGE_PLUGINS_REFERENCE_ERROR_H_

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

#include "gangway/plugin_abi.h"

namespace reference {

class Error : public std::runtime_error {
 public:
  Error(gw_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  gw_code code() const { return code_; }

 private:
  gw_code code_;
};

template <typename... Parts>
[[noreturn]] void Fail(gw_code code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

// Runs `body`, and reports whatever it throws through `error`.
template <typename Body>
gw_code Guarded(gw_error* error, const Body& body) noexcept {
  try {
    body();
    return GW_OK;
  } catch (const Error& failure) {
    error->set(error, failure.what());
    return failure.code();
  } catch (const std::bad_alloc&) {
    error->set(error, "out of host memory");
    return GW_RESOURCE_EXHAUSTED;
  } catch (const std::exception& failure) {
    error->set(error, failure.what());
    return GW_INTERNAL;
  }
}

}  // namespace reference

#endif  // GANGWAY_BRIDGE_PLUGINS_REFERENCE_ERROR_H_
