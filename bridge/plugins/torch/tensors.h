// Tensor handles. A gw_handle is an AtenTensorHandle: a pointer to a heap-allocated at::Tensor.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_

#include <ATen/core/ATen_fwd.h>
#include <c10/core/TensorImpl.h>

#include <memory>
#include <string>

#include "gangway/plugin_abi.h"
#include "gpus.h"
#include "own_calls.h"
#include "tensor_facts.h"

namespace gangway::pytorch {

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

// A handle of an op's result, which nothing else refers to.
std::unique_ptr<at::Tensor> OwnResult(at::Tensor tensor);

// The same elements and version counter, with a shape that can change on its own.
at::Tensor Alias(const at::Tensor& tensor);

// ---- In wrappers.cc ----

// gw_plugin's `wrap`, for the usual case. Gives null, and takes nothing, for any other.
at::Tensor* TryWrapOnHost(const gw_memory& memory);

// Deletes any handle, or lets go of its memory and keeps it for TryWrapOnHost.
void Recycle(at::Tensor* handle);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_TENSORS_H_
