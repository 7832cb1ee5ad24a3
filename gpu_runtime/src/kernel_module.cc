#include "kernel_module.h"

#include <algorithm>

#include "cuda_stream.h"
#include "kernels.fatbin.h"
#include "kernels/bodies.h"

namespace gangway::internal {

absl::StatusOr<std::unique_ptr<KernelModule>> KernelModule::Load(Ref<CudaContext> context) {
  std::unique_ptr<KernelModule> self(new KernelModule(std::move(context)));
  const Driver& driver = self->context_->driver();
  GW_RETURN_IF_ERROR(self->context_->Run([&]() -> absl::Status {
    CUmodule module = nullptr;
    GW_RETURN_IF_ERROR(GW_CUDA(driver, ModuleLoadData, &module, kFatbin));
    self->module_ = module;
    auto& [add, mul, relu] = self->elementwise_;
    for (const auto& [name, kernel] : {std::pair{"gw_add_f32", &add},
                                       {"gw_mul_f32", &mul},
                                       {"gw_relu_f32", &relu},
                                       {"gw_strided_copy", &self->strided_copy_}}) {
      GW_RETURN_IF_ERROR(GW_CUDA(driver, ModuleGetFunction, kernel, module, name));
    }
    return GW_CUDA(driver, DeviceGetAttribute, &self->num_multiprocessors_,
                   CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, self->context_->cu_device());
  }));
  return self;
}

KernelModule::~KernelModule() {
  if (module_ == nullptr) return;
  // cuda.h does not promise that unloading waits for the module's queued kernels.
  context_
      ->Run([&] {
        GW_CUDA_INSIST(context_->driver(), CtxSynchronize).IgnoreError();
        return GW_CUDA_INSIST(context_->driver(), ModuleUnload, module_);
      })
      .IgnoreError();
}

absl::Status KernelModule::Launch(const Stream& stream, CUfunction kernel, int64_t work_items,
                                  void* args) const {
  // The kernels loop over their grid, so it only has to be large enough to fill the device.
  constexpr int64_t kBlock = 256;
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  const int64_t blocks =
      std::min((work_items + kBlock - 1) / kBlock, num_multiprocessors_ * kBlocksPerMultiprocessor);
  return GW_CUDA(context_->driver(), LaunchKernel, kernel, blocks, 1, 1,
                 std::min(work_items, kBlock), 1, 1, 0, Native(stream), &args, nullptr);
}

absl::Status KernelModule::Elementwise(const Stream& stream, ElementwiseOp op, const float* a,
                                       const float* b, float* out, int64_t count) const {
  const bool aligned =
      (DevicePointer(a) | DevicePointer(b) | DevicePointer(out)) % sizeof(kernels::Float4) == 0;
  kernels::ElementwiseArgs args = {a, b, out, count, aligned ? count / 4 : 0};
  return Launch(stream, elementwise_[static_cast<size_t>(op)], aligned ? (count + 3) / 4 : count,
                &args);
}

absl::Status KernelModule::Copy(const Stream& stream, const CopyPlan& plan, const void* from,
                                void* to, int64_t first, int64_t count) const {
  if (plan.contiguous()) {
    return GW_CUDA(context_->driver(), MemcpyAsync, DevicePointer(to) + first * plan.unit,
                   DevicePointer(from) + first * plan.unit, count * plan.unit, Native(stream));
  }
  kernels::StridedCopy::Args args = {static_cast<const char*>(from), static_cast<char*>(to), first,
                                     count, static_cast<int32_t>(plan.unit)};
  for (const CopyPlan::Dimension& dim : plan.dims) {
    args.shape[args.rank] = dim.size;
    args.from_strides[args.rank] = dim.from_stride;
    args.to_strides[args.rank++] = dim.to_stride;
  }
  return Launch(stream, strided_copy_, count, &args);
}

}  // namespace gangway::internal
