// The arguments and results of an intercepted op, between PyTorch's values and Gangway's.
#ifndef GANGWAY_PYTHON_SRC_TORCH_VALUES_H_
#define GANGWAY_PYTHON_SRC_TORCH_VALUES_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <utility>
#include <vector>

#include "gpu_call.h"

namespace gangway::python {

inline constexpr char kPlugin[] = "torch";

// Throws an error as the c10::Error that PyTorch turns into the matching Python exception.
void ThrowIfError(const absl::Status& status);

template <typename T>
T OrThrow(absl::StatusOr<T> value) {
  ThrowIfError(value.status());
  return *std::move(value);
}

// What the argument is, such as "a named tensor", if the bridge has no value for it. Else null.
const char* Obstacle(const c10::IValue& argument, const c10::Argument& parameter);

bool IsWritten(const c10::Argument& parameter);

// Whether leaving the argument out would mean the same.
bool IsDefault(const c10::IValue& argument, const c10::Argument& parameter);

// Converts the values of one call. Tensors are shared both ways.
class Crossing {
 public:
  // `allocator` is that of a call on a GPU, or null.
  Crossing(Interception& interception, const c10::FunctionSchema& schema, TorchAllocator* allocator)
      : interception_(interception), schema_(schema), allocator_(allocator) {}

  // The argument must have no Obstacle.
  Value ToValue(const c10::IValue& argument, const c10::Argument& parameter);
  c10::IValue FromValue(const Value& result, const c10::TypePtr& type) const;

  // Each tensor among the arguments so far, and whether the op's schema says that it is written.
  absl::Span<const std::pair<TensorHandle, bool>> tensors() const { return tensors_; }

 private:
  Value ToTensor(const at::Tensor& tensor, const c10::Argument& parameter);
  at::Tensor FromTensor(const TensorHandle& handle) const;

  Interception& interception_;
  const c10::FunctionSchema& schema_;
  TorchAllocator* const allocator_;
  absl::InlinedVector<std::pair<TensorHandle, bool>, 6> tensors_;
};

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TORCH_VALUES_H_
