// Float32 add, multiply and relu, on the host and on GPUs, under their TensorFlow and ATen names.
#ifndef GANGWAY_BRIDGE_SRC_BUILTIN_KERNELS_H_
#define GANGWAY_BRIDGE_SRC_BUILTIN_KERNELS_H_

#include "core.h"

namespace gangway::internal {

absl::Status AddBuiltinKernels(Core& core);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_BUILTIN_KERNELS_H_
