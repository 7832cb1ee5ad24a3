// An ATen op whose CPU kernel runs as a simulated CUDA kernel, when its stream gets to it.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_DEFERRED_OP_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_DEFERRED_OP_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "gangway/simulator.h"

namespace gangway::stand_in {

// `value` with each defined tensor in it replaced, through any lists.
c10::IValue MapTensors(const c10::IValue& value,
                       c10::function_ref<at::Tensor(const at::Tensor&)> replace);

// The tensor's dtype, shape and strides on another storage.
at::Tensor Like(const at::Tensor& tensor, c10::Storage storage, int64_t offset);

bool IsWritten(const c10::Argument& parameter);

// Like a real kernel it has only addresses, and keeps no GPU memory alive.
class DeferredOp {
 public:
  // `results` has the new tensors for the op to fill, and none in place of any other result.
  DeferredOp(const c10::OperatorHandle& op, const c10::Stack& arguments, const c10::Stack& results);

  // Queues it on PyTorch's current stream.
  static void Launch(std::unique_ptr<DeferredOp> op, c10::DeviceIndex device);

 private:
  struct Use {
    const char* first;
    gw_sim_access access;
  };

  static void Body(const gw_sim_thread* thread, const void* const* params);
  void Run(const gw_sim_thread* thread) const;

  c10::OperatorHandle op_;
  // The arguments and then the results. A meta tensor stands for the next of `uses_`.
  c10::Stack values_;
  std::vector<Use> uses_;
  bool in_graph_ = false;  // and so run any number of times
};

}  // namespace gangway::stand_in

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_DEFERRED_OP_H_
