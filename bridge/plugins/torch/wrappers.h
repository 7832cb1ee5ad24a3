// Tensors over writable host memory from Gangway. Making one takes four allocations and costs more
// than the rest of a share, so each thread keeps a few released ones, without their memory.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_WRAPPERS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_WRAPPERS_H_

#include <ATen/core/ATen_fwd.h>

#include "gangway/plugin_abi.h"

namespace gangway::pytorch {

// gw_plugin's `wrap`, for the usual case. Gives null, and takes nothing, for any other.
at::Tensor* TryWrapOnHost(const gw_memory& memory);

// Deletes any handle, or lets go of its memory and keeps it for TryWrapOnHost.
void Recycle(at::Tensor* handle);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_WRAPPERS_H_
