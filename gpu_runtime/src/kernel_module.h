// The embedded kernels, loaded on one device.
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNEL_MODULE_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNEL_MODULE_H_

#include <array>
#include <memory>

#include "cuda_context.h"
#include "host_runtime/internal/kernels/copy_plan.h"
#include "host_runtime/internal/kernels/elementwise.h"

namespace gangway::internal {

// The launches are for use inside Stream::Submit, which orders them and sets the context.
class KernelModule {
 public:
  static absl::StatusOr<std::unique_ptr<KernelModule>> Load(Ref<CudaContext> context);
  ~KernelModule();

  absl::Status Elementwise(const Stream& stream, Arithmetic kernel, const float* a, const float* b,
                           float* out, int64_t count) const;
  // CopyPlan::Run on the device. A contiguous plan goes to the copy engine instead.
  absl::Status Copy(const Stream& stream, const CopyPlan& plan, const void* from, void* to,
                    int64_t first, int64_t count) const;

 private:
  explicit KernelModule(Ref<CudaContext> context) : context_(std::move(context)) {}

  absl::Status Launch(const Stream& stream, CUfunction kernel, int64_t blocks, void* args) const;

  const Ref<CudaContext> context_;
  CUmodule module_ = nullptr;
  std::array<CUfunction, 3> elementwise_{};  // by ElementwiseOp
  // For units of 1, 2, 4, 8 and 16 bytes.
  std::array<CUfunction, 5> gather_{};
  std::array<CUfunction, 5> transpose_{};
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNEL_MODULE_H_
