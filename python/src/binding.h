// What the parts of the extension module `gangway._native` share.
#ifndef GANGWAY_PYTHON_SRC_BINDING_H_
#define GANGWAY_PYTHON_SRC_BINDING_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gpu.h"
#include "interpreter.h"
#include "torch_objects.h"

namespace gangway::python {

inline constexpr TensorType kTorch = "torch";

// A line of the binding would mean nothing to a Python caller, so errors name none.
inline constexpr Runtime::Location kNowhere;

// The native half of a gangway.Runtime.
struct Bridge {
  // Runs `function(Runtime&)` without the GIL. If it could have to wait for an op or a GPU, it runs
  // aside, and must own what it uses.
  template <typename Function>
  auto Blocking(Function function) const {
    if (gpu) RefuseCapture();
    if ((!gpu && !HasPendingOps()) || FrontEnd::InsideOp())
      return WithoutGil([&] { return function(*runtime); });
    using Result = decltype(function(*runtime));
    const auto result = std::make_shared<Result>();
    RunAside([result, function, runtime = runtime] { *result = function(*runtime); });
    return std::move(*result);
  }
  // The same for one that converts `tensor`. Only this thread knows the caller's current stream.
  template <typename Function>
  auto Converting(const TensorHandle& tensor, Function function) const {
    if (!FrontEnd::WhereWritable(tensor).value_or(Device::Cpu()).is_gpu())
      return Blocking(std::move(function));
    RefuseCapture();
    return WithoutGil([&] { return function(*runtime); });
  }

  // Shares a torch.Tensor, once that plugin is loaded. Raises BufferError.
  TensorHandle AdoptTorch(nb::handle tensor, bool itself) const;
  // Call it before giving the caller the tensor's memory to write. Waits for the ops that use it.
  void PrepareToHandOut(const TensorHandle& tensor) const;

  // Runtime::Get. Raises BufferError.
  AnyTensor Get(const TensorHandle& tensor, TensorType to, const CallOptions& options = {}) const;

  std::shared_ptr<Runtime> runtime;
  Ref<Gpu> gpu;
  bool allows_copies;
  std::vector<std::string> plugins;  // those that are loaded
  const TorchObjects* torch = nullptr;
  std::set<std::string, std::less<>> python_kernels;  // the ops that have one
};

// A class of its own, since nanobind would make an enum of DType.
struct ElementType {
  DType dtype;
  uint16_t lanes = 1;  // only for a DLPack export
};

// `copy` is as in the array API.
inline CallOptions OptionsFor(std::optional<Device> device, std::optional<bool> copy) {
  CallOptions options = {.device = device, .eager = true};
  if (copy) options.copy = *copy ? CopyPolicy::kAlways : CopyPolicy::kNever;
  return options;
}

// Waits until `access` to the tensor is in order, and raises its error.
AnyTensor Ready(const TensorHandle& tensor, Access access = Access::kRead);
std::vector<int64_t> AwaitShape(const TensorHandle& tensor);

// False while it is pending.
bool IsOpaque(const TensorHandle& tensor);
DType AwaitDType(const TensorHandle& tensor);

void BindDLPack(nb::module_& module, nb::class_<Bridge>& bridge);
void BindKernels(nb::class_<Bridge>& bridge);
void BindOps(nb::class_<Bridge>& bridge);
void BindRecoding(nb::class_<Bridge>& bridge);

// Registers the conversion that BindRecoding's method runs.
absl::Status AddRecoding(Registry& registry);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_BINDING_H_
