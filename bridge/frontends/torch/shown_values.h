// The arguments and results of an intercepted op, between PyTorch's values and Gangway's.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_SHOWN_VALUES_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_SHOWN_VALUES_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <forward_list>
#include <string>
#include <vector>

#include "gangway/intercept_abi.h"

namespace gangway::pytorch {

// False if the bridge has no value for one of them, such as a named tensor.
bool CanCross(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

// A call's arguments or results as Gangway takes them. It borrows from `given`.
class ShownValues {
 public:
  // With `runtime`, they are for a native kernel. Each tensor that is written then gets memory of
  // its own, and only its device is described.
  ShownValues(const std::vector<c10::Argument>& parameters, c10::ArrayRef<c10::IValue> given,
              gw_interceptor* runtime = nullptr);
  ShownValues(const ShownValues&) = delete;
  ShownValues& operator=(const ShownValues&) = delete;

  gw_shown_values get() const {
    return {values_.data(), names_.data(), values_.size(), described_.data()};
  }

 private:
  gw_value Convert(const c10::IValue& argument, const c10::Argument& parameter);
  gw_value ConvertTensor(const at::Tensor& tensor, const c10::Argument& parameter);

  gw_interceptor* const runtime_;
  c10::SmallVector<gw_value, 4> values_;
  c10::SmallVector<const char*, 4> names_;
  c10::SmallVector<DLTensor, 4> described_;
  // What the values point to, where `given` does not have it.
  std::forward_list<std::vector<gw_value>> lists_;
  std::forward_list<at::Tensor> tensors_;
  std::forward_list<std::string> texts_;
};

// A native kernel's result, which shares its tensors. The rest are as in gw_interception::results.
c10::IValue FromResult(const gw_value& result, const c10::TypePtr& type, gw_interceptor& runtime,
                       gw_call_memory* memory, bool wrappers);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_SHOWN_VALUES_H_
