// Gangway's own float32 add, multiply and relu, under their TensorFlow and ATen names.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_BUILTIN_KERNELS_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_BUILTIN_KERNELS_H_

#include "services.h"

namespace gangway::internal {

struct BuiltinKernel {
  std::string_view op;
  Kernel function;  // for any device
  std::vector<size_t> writes;
};

std::vector<BuiltinKernel> BuiltinKernels(Services& services);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_BUILTIN_KERNELS_H_
