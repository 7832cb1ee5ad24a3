// Failures, as the SDK has them, and PyTorch's own.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_

#include "gangway/sdk/error.h"

namespace gangway::pytorch {

using sdk::Fail;

gw_code ReportException(gw_error* error) noexcept;

gw_code Guarded(gw_error* error, const auto& body) noexcept {
  return sdk::Guarded<ReportException>(error, body);
}

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_ERROR_H_
