#include "kernel_module.h"

#include <algorithm>
#include <bit>

#include "copy_launch.h"
#include "host_runtime/internal/base/status.h"
#include "kernels.fatbin.h"
#include "kernels.ptx.h"
#include "kernels/bodies.h"

namespace gangway::internal {

absl::StatusOr<std::unique_ptr<KernelModule>> KernelModule::Load(Ref<CudaContext> context) {
  std::unique_ptr<KernelModule> self(new KernelModule(std::move(context)));
  const Driver& driver = self->context_->driver();
  const auto find = [&](CUfunction& kernel, const std::string& name) {
    return GW_CUDA(driver, ModuleGetFunction, &kernel, self->module_, name.c_str());
  };
  GW_RETURN_IF_ERROR(self->context_->RunRelaxed([&]() -> absl::Status {
    // A driver that is older than the compiler cannot read all that the compiler made.
    const void* image = driver.version() >= CUDA_VERSION ? static_cast<const void*>(kFatbin) : kPtx;
    CUmodule module = nullptr;
    GW_RETURN_IF_ERROR(Annotate(GW_CUDA(driver, ModuleLoadData, &module, image),
                                "cannot load the kernels, which need a Turing or later GPU"));
    self->module_ = module;
    auto& [add, mul, relu] = self->elementwise_;
    GW_RETURN_IF_ERROR(find(add, "gw_add_f32"));
    GW_RETURN_IF_ERROR(find(mul, "gw_mul_f32"));
    GW_RETURN_IF_ERROR(find(relu, "gw_relu_f32"));
    for (size_t i = 0; i < self->gather_.size(); ++i) {
      GW_RETURN_IF_ERROR(find(self->gather_[i], Cat("gw_gather_", 1 << i)));
      GW_RETURN_IF_ERROR(find(self->transpose_[i], Cat("gw_transpose_", 1 << i)));
    }
    return absl::OkStatus();
  }));
  return self;
}

KernelModule::~KernelModule() {
  if (module_ == nullptr) return;
  // cuda.h does not promise that unloading waits for the module's queued kernels.
  context_
      ->RunRelaxed([&] {
        GW_CUDA_INSIST(context_->driver(), CtxSynchronize).IgnoreError();
        return GW_CUDA_INSIST(context_->driver(), ModuleUnload, module_);
      })
      .IgnoreError();
}

absl::Status KernelModule::Launch(const Stream& stream, CUfunction kernel, int64_t blocks,
                                  void* args) const {
  if (blocks > INT32_MAX) return InvalidArgument("it is too large for one kernel. Do it in parts.");
  return GW_CUDA(context_->driver(), LaunchKernel, kernel, blocks, 1, 1, kernels::kBlockThreads, 1,
                 1, 0, Native(stream), &args, nullptr);
}

absl::Status KernelModule::Elementwise(const Stream& stream, Arithmetic kernel, const float* a,
                                       const float* b, float* out, int64_t count) const {
  const bool aligned =
      (DevicePointer(a) | DevicePointer(b) | DevicePointer(out)) % sizeof(kernels::Bytes16) == 0;
  const int64_t vectors = aligned ? count / 4 : 0;
  kernels::ElementwiseArgs args = {a, b, out, vectors, count - 4 * vectors};
  args.flushes = kernel.as_tensorflow;
  args.unsigned_zeros = kernel.as_tensorflow ? UnsignedZeros(kernel.op, count) : 0;
  const int64_t blocks = (std::max(vectors, args.scalars) - 1) / args.kBlockItems + 1;
  return Launch(stream, elementwise_[static_cast<size_t>(kernel.op)], blocks, &args);
}

absl::Status KernelModule::Copy(const Stream& stream, const CopyPlan& plan, const void* from,
                                void* to, int64_t first, int64_t count) const {
  if (plan.contiguous()) {
    return GW_CUDA(context_->driver(), MemcpyAsync, DevicePointer(to) + first * plan.unit,
                   DevicePointer(from) + first * plan.unit, count * plan.unit, Native(stream));
  }
  const int by_unit = std::countr_zero(static_cast<uint64_t>(plan.unit));
  if (count == plan.count) {
    kernels::TransposeArgs args{};
    if (const int64_t blocks = PlanTranspose(plan, from, to, args))
      return Launch(stream, transpose_[by_unit], blocks, &args);
  }
  kernels::GatherArgs args{};
  return Launch(stream, gather_[by_unit], PlanGather(plan, from, to, first, count, args), &args);
}

}  // namespace gangway::internal
