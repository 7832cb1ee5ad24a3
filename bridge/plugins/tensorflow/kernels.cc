// Picks the GPU kernel that TensorFlow would pick, from its registered kernel definitions.
#include <algorithm>
#include <functional>
#include <utility>

#include "catalog.h"

namespace gangway::tf {

std::vector<KernelDef> ReadGpuKernels(const std::string& op) {
  std::vector<KernelDef> kernels;
  const CallStatus status;
  const BufferPtr buffer(TF_GetRegisteredKernelsForOp(op.c_str(), status));
  status.Check();
  // A DEFAULT kernel serves any device that lacks its own. These two do their arithmetic on the
  // host, and crash on a device's memory.
  const bool default_works = op != "AssignAddVariableOp" && op != "AssignSubVariableOp";
  for (const std::string_view encoded : ListItems(ToView(*buffer))) {
    const KernelDef kernel = KernelDef::Decode(encoded);
    // A labelled kernel must be asked for.
    if ((kernel.device_type == "GPU" || (default_works && kernel.device_type == "DEFAULT")) &&
        kernel.label.empty()) {
      kernels.push_back(kernel);
    }
  }
  std::ranges::sort(kernels, std::greater(), [](const KernelDef& kernel) {
    return std::pair(kernel.device_type == "GPU", kernel.priority);
  });
  return kernels;
}

const KernelDef* MatchKernel(const Op& op,
                             absl::FunctionRef<const AttrValue*(const std::string& name)> attr) {
  const auto holds = [&](const KernelDef::Constraint& constraint) {
    const AttrValue* value = attr(constraint.name);
    return value != nullptr && Allows(constraint.allowed_values, *value);
  };
  for (const KernelDef& kernel : op.gpu_kernels) {
    if (std::ranges::all_of(kernel.constraint, holds)) return &kernel;
  }
  return nullptr;
}

bool Allows(const AttrValue& allowed, const AttrValue& value) {
  return value.is_set() && std::ranges::all_of(value.items, [&](const AttrValue::Item& item) {
           return std::ranges::count(allowed.items, item) != 0;
         });
}

}  // namespace gangway::tf
