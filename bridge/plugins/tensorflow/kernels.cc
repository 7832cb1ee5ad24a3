#include "kernels.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "c_api.h"

namespace gangway::tf {

using tensorflow::AttrValue;
using tensorflow::KernelDef;

void ReadGpuKernels(const std::string& op, std::vector<KernelDef>& kernels) {
  const CallStatus status;
  const BufferPtr buffer(TF_GetRegisteredKernelsForOp(op.c_str(), status));
  status.Check();
  tensorflow::KernelList list;
  Parse(*buffer, list);
  // A DEFAULT kernel serves any device that lacks its own. These two do their arithmetic on the
  // host, and crash on a device's memory.
  const bool default_works = op != "AssignAddVariableOp" && op != "AssignSubVariableOp";
  for (const KernelDef& kernel : list.kernel()) {
    // A labelled kernel must be asked for.
    if ((kernel.device_type() == "GPU" || (default_works && kernel.device_type() == "DEFAULT")) &&
        kernel.label().empty()) {
      kernels.push_back(kernel);
    }
  }
  std::ranges::sort(kernels, std::greater(), [](const KernelDef& kernel) {
    return std::pair(kernel.device_type() == "GPU", kernel.priority());
  });
}

const KernelDef* MatchKernel(std::span<const KernelDef> kernels,
                             absl::FunctionRef<const AttrValue*(const std::string& name)> attr) {
  const auto holds = [&](const KernelDef::AttrConstraint& constraint) {
    const AttrValue* value = attr(constraint.name());
    return value != nullptr && Allows(constraint.allowed_values(), *value);
  };
  for (const KernelDef& kernel : kernels) {
    if (std::ranges::all_of(kernel.constraint(), holds)) return &kernel;
  }
  return nullptr;
}

bool Allows(const AttrValue& allowed, const AttrValue& value) {
  const auto has = [](const auto& set, const auto& item) {
    return std::find(set.begin(), set.end(), item) != set.end();
  };
  const auto has_all = [&](const auto& set, const auto& items) {
    return std::ranges::all_of(items, [&](const auto& item) { return has(set, item); });
  };
  const AttrValue::ListValue& list = allowed.list();
  switch (value.value_case()) {
    case AttrValue::kType:
      return has(list.type(), value.type());
    case AttrValue::kS:
      return has(list.s(), value.s());
    case AttrValue::kI:
      return has(list.i(), value.i());
    case AttrValue::kB:
      return has(list.b(), value.b());
    case AttrValue::kList:
      return has_all(list.type(), value.list().type()) && has_all(list.s(), value.list().s());
    default:
      return false;
  }
}

}  // namespace gangway::tf
