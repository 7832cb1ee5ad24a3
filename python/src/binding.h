// What the parts of the extension module `gangway._native` share.
#ifndef GANGWAY_PYTHON_SRC_BINDING_H_
#define GANGWAY_PYTHON_SRC_BINDING_H_

#include <memory>
#include <optional>

#include "interpreter.h"

namespace gangway::python {

// The native half of a gangway.Runtime.
struct Bridge {
  // Runs `function(Runtime&)` without the GIL. If it could have to wait for an op or a GPU, it runs
  // aside, and must own what it uses.
  template <typename Function>
  auto Blocking(Function function) const {
    if (!gpu && !HasPendingOps()) return WithoutGil([&] { return function(*runtime); });
    using Result = decltype(function(*runtime));
    const auto result = std::make_shared<Result>();
    RunAside([result, function, runtime = runtime] { *result = function(*runtime); });
    return std::move(*result);
  }

  std::shared_ptr<Runtime> runtime;
  Ref<Gpu> gpu;
};

// A class of its own, since nanobind would make an enum of DType.
struct ElementType {
  DType dtype;
};

// `copy` is as in the array API.
inline CallOptions OptionsFor(std::optional<Device> device, std::optional<bool> copy) {
  CallOptions options = {.device = device};
  if (copy) options.copy = *copy ? CopyPolicy::kAlways : CopyPolicy::kNever;
  return options;
}

void BindDLPack(nb::module_& module, nb::class_<Bridge>& bridge);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_BINDING_H_
