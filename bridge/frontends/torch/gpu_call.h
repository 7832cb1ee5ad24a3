// An intercepted op on a GPU. It runs on the caller's current stream and in PyTorch's memory, so
// that to the rest of the program it is an op like any other.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <optional>

#include "gangway/intercept_abi.h"

namespace gangway::pytorch {

// The GPU of the first written tensor, else of the first tensor, else the first that is named.
// Gives each plain "cuda" its index, which is the current device's only until the op starts.
std::optional<c10::Device> ChooseGpu(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

// See gw_front_end.
gw_code FindCurrentStream(int32_t gpu, void** stream, int64_t* number, gw_error* error);
gw_code AllocateOnGpu(int32_t gpu, const int64_t* stream, size_t size, void** data,
                      gw_handle** storage, gw_error* error);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_GPU_CALL_H_
