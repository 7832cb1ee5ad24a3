// The arguments and results of an intercepted op, between PyTorch's values and Gangway's.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "gpu_call.h"

namespace gangway::pytorch {

inline constexpr TensorType kTorchType = "torch";

// False if the bridge has no value for one of them, such as a named tensor.
bool CanCross(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

// Whether leaving the argument out would mean the same.
bool IsDefault(const c10::IValue& argument, const c10::Argument& parameter);

// Converts the values of one call. Tensors are shared both ways.
class Crossing {
 public:
  // `allocator` is that of a call on a GPU, or null.
  Crossing(Interception& interception, TorchAllocator* allocator)
      : interception_(interception), allocator_(allocator) {}

  Value ToValue(const c10::IValue& argument, const c10::Argument& parameter) const;
  c10::IValue FromValue(const Value& result, const c10::TypePtr& type) const;

 private:
  Value ToTensor(const at::Tensor& tensor, const c10::Argument& parameter) const;
  at::Tensor FromTensor(const TensorHandle& handle) const;

  Interception& interception_;
  TorchAllocator* const allocator_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_VALUES_H_
