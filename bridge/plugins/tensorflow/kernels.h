// Picks the GPU kernel that TensorFlow would pick, from its registered kernel definitions.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/framework/kernel_def.pb.h"

namespace gangway::tf {

// Appends the kernels of `op` that a GPU can run, the best first.
void ReadGpuKernels(const std::string& op, std::vector<tensorflow::KernelDef>& kernels);

// The first kernel whose constraints hold, or null. `attr` gives null for an unset attribute.
const tensorflow::KernelDef* MatchKernel(
    std::span<const tensorflow::KernelDef> kernels,
    absl::FunctionRef<const tensorflow::AttrValue*(const std::string& name)> attr);

// Whether `value`, or each of its items, is in the list `allowed`.
bool Allows(const tensorflow::AttrValue& allowed, const tensorflow::AttrValue& value);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_
