// Picks the GPU kernel that TensorFlow would pick, from its registered kernel definitions.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "definitions.h"

namespace gangway::tf {

// Appends the kernels of `op` that a GPU can run, the best first.
void ReadGpuKernels(const std::string& op, std::vector<KernelDef>& kernels);

// The first kernel whose constraints hold, or null. `attr` gives null for an unset attribute.
const KernelDef* MatchKernel(std::span<const KernelDef> kernels,
                             absl::FunctionRef<const AttrValue*(const std::string& name)> attr);

// Whether `value`, or each of its items, is in the list `allowed`.
bool Allows(const AttrValue& allowed, const AttrValue& value);

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_KERNELS_H_
