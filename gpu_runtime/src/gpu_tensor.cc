#include "gangway/gpu_tensor.h"
#include "host_runtime/internal/base/status.h"

namespace gangway {

absl::StatusOr<DenseGpuTensor> DenseGpuTensor::From(DenseTensor tensor) {
  if (!tensor.device().is_gpu()) {
    return internal::InvalidArgument(tensor.dtype(), ToString(tensor.shape()),
                                     tensor.device().is_host()
                                         ? " is in host memory"
                                         : internal::Cat(" is on ", tensor.device()),
                                     ". Convert it to dense_gpu.");
  }
  return DenseGpuTensor(std::move(tensor));
}

absl::StatusOr<DenseGpuTensor> DenseGpuTensor::Create(Ref<Buffer> buffer, DType dtype,
                                                      Layout layout, size_t byte_offset) {
  GW_ASSIGN_OR_RETURN(DenseTensor tensor, DenseTensor::Create(std::move(buffer), dtype,
                                                              std::move(layout), byte_offset));
  return From(std::move(tensor));
}

}  // namespace gangway
