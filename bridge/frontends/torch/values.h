// The arguments and results of an intercepted op, between PyTorch's values and Gangway's.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_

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

// A call's arguments as Gangway takes them. It borrows from `given`.
class Arguments {
 public:
  Arguments(gw_interceptor& runtime, const c10::FunctionSchema& schema,
            c10::ArrayRef<c10::IValue> given);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  void PutIn(gw_interception& call) const;

 private:
  gw_value Convert(const c10::IValue& argument, const c10::Argument& parameter);
  gw_value ConvertTensor(const at::Tensor& tensor, const c10::Argument& parameter);

  gw_interceptor& runtime_;
  c10::SmallVector<gw_value, 4> values_;
  c10::SmallVector<const char*, 4> names_;
  c10::SmallVector<DLDevice, 4> tensor_devices_;
  // What the values point to, where `given` does not have it.
  std::forward_list<std::vector<gw_value>> lists_;
  std::forward_list<at::Tensor> tensors_;
  std::forward_list<std::string> texts_;
};

// A native kernel's result, which shares its tensors. `memory` is as in gw_interception::results.
c10::IValue FromResult(const gw_value& result, const c10::TypePtr& type, gw_interceptor& runtime,
                       gw_call_memory* memory);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_
