// Tensor handles. A gw_handle is an AtenTensorHandle: a pointer to a heap-allocated at::Tensor.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_

#include <ATen/core/ATen_fwd.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <memory>
#include <string>

#include "gangway/plugin_abi.h"
#include "gpus.h"

namespace gangway::pytorch {

// While it lives, this thread's ATen calls are the plugin's own. gangway.torch.dispatch() sends a
// thread's ops to the bridge by this dispatch key, and an op that is there must not cross again.
class OwnCalls {
 public:
  // `also` are other keys to leave out.
  explicit OwnCalls(c10::DispatchKeySet also = {}) : guard_(also.add(c10::DispatchKey::Fake)) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_;
};

inline at::Tensor* FromHandle(gw_handle* handle) { return reinterpret_cast<at::Tensor*>(handle); }
inline gw_handle* ToHandle(at::Tensor* tensor) { return reinterpret_cast<gw_handle*>(tensor); }

// As in gw_plugin, but they throw.
gw_handle* Wrap(const Gpus& gpus, const gw_memory& memory);
void Inspect(const at::Tensor& tensor, gw_tensor_info* info);
void View(const at::Tensor& tensor, gw_memory* memory);
gw_handle* Resolve(const Gpus& gpus, const at::Tensor& tensor, void* stream);
void Parts(const at::Tensor& tensor, gw_result_sink* sink);
void NoteBorrow(const at::Tensor& tensor);
gw_owner WriteCounter(const at::Tensor& tensor);
int CountWrites(void* counter, int writes);
gw_handle* Retain(gw_handle* handle);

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

// A handle of an op's result, which nothing else refers to.
std::unique_ptr<at::Tensor> OwnResult(at::Tensor tensor);

// What the tensor is, if it has no dense form. Otherwise null.
const char* OpaqueKind(const at::Tensor& tensor);

// For a dense tensor: the bytes from the start of its first element to the end of its last, and
// whether they all lie in its storage.
size_t Extent(const at::Tensor& tensor);
bool FitsStorage(const at::Tensor& tensor);

// The same elements and version counter, with a shape that can change on its own.
at::Tensor Alias(const at::Tensor& tensor);

// A rank-0 host tensor that takes part in type promotion as a Python number does.
at::Tensor WrappedNumber(const c10::Scalar& number);

// "float32[2, 3] on cpu".
std::string Describe(const at::Tensor& tensor);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_
