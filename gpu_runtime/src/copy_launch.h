// Chooses the kernel for a strided copy on a GPU, and its arguments.
#ifndef GANGWAY_GPU_RUNTIME_SRC_COPY_LAUNCH_H_
#define GANGWAY_GPU_RUNTIME_SRC_COPY_LAUNCH_H_

#include "host_runtime/internal/kernels/copy_plan.h"
#include "kernels/gather.h"
#include "kernels/transpose.h"

namespace gangway::internal {

// Each fills `args` and gives the number of blocks. `from` and `to` are where unit 0 is.

int64_t PlanGather(const CopyPlan& plan, const void* from, void* to, int64_t first, int64_t count,
                   kernels::GatherArgs& args);
// For the whole of a copy. Gives 0 if tiles would not help it.
int64_t PlanTranspose(const CopyPlan& plan, const void* from, void* to,
                      kernels::TransposeArgs& args);

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_COPY_LAUNCH_H_
