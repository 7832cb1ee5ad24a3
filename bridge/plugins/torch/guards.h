// Checks that ATen leaves to its Python callers or to nobody. Without them, these ops crash the
// process or read out of bounds on plain bad input.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_GUARDS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_GUARDS_H_

#include <ATen/core/ATen_fwd.h>

#include <string_view>
#include <vector>

namespace c10 {
struct FunctionSchema;
struct IValue;
}  // namespace c10

namespace gangway::pytorch {

// Either may be null. They throw to refuse the call, and never wait for a GPU.
struct Guard {
  void (*before)(const c10::FunctionSchema& schema,
                 const std::vector<c10::IValue>& arguments) = nullptr;
  void (*after)(const at::Tensor& result) = nullptr;
};

// `name` has no prefix and no overload.
Guard GuardFor(std::string_view name);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_GUARDS_H_
