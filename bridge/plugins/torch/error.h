// Failures. Inside the plugin they are exceptions, like PyTorch's own, and Guarded keeps both kinds
// from crossing the ABI.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_

#include <c10/util/StringUtil.h>

#include <stdexcept>
#include <string>

#include "gangway/plugin_abi.h"

namespace gangway::pytorch {

class Error : public std::runtime_error {
 public:
  Error(gw_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  gw_code code() const { return code_; }

 private:
  gw_code code_;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(gw_code code, const Parts&... parts) {
  throw Error(code, c10::str(parts...));
}

// Describes the exception that is being handled.
gw_code ReportException(gw_error* error) noexcept;

// Runs `body`, and reports whatever it throws through `error`.
template <typename Body>
gw_code Guarded(gw_error* error, const Body& body) noexcept {
  try {
    body();
    return GW_OK;
  } catch (...) {
    return ReportException(error);
  }
}

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_
