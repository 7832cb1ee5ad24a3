// What kind of tensor a tensor is, and where its elements lie.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_TENSOR_FACTS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_TENSOR_FACTS_H_

#include <ATen/core/ATen_fwd.h>
#include <c10/core/TensorImpl.h>

#include <string>

namespace gangway::pytorch {

// Whether it is an ordinary host tensor: dense, not lazy, and unknown to autograd.
inline bool IsOrdinary(const c10::TensorImpl& impl) {
  // An inference tensor lacks the first two.
  constexpr c10::DispatchKeySet kUsual =
      c10::DispatchKeySet({c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutogradCPU,
                           c10::DispatchKey::AutocastCPU, c10::DispatchKey::CPU});
  return (impl.key_set() | kUsual) == kUsual && impl.key_set().has(c10::DispatchKey::CPU) &&
         impl.unsafe_storage() && !impl.has_symbolic_sizes_strides() &&
         impl.autograd_meta() == nullptr;
}

// False for a nested, symbolic or undefined tensor.
bool HasConcreteShape(const at::Tensor& tensor);

// What the tensor is, if it has no dense form. Otherwise null.
const char* OpaqueKind(const at::Tensor& tensor);

// For a dense tensor: the bytes from the start of its first element to the end of its last, and
// whether they all lie in its storage.
size_t Extent(const at::Tensor& tensor);
bool FitsStorage(const at::Tensor& tensor);

// "float32[2, 3] on cpu".
std::string Describe(const at::Tensor& tensor);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_TENSOR_FACTS_H_
