#include "gangway/device_kind.h"
#include "host_runtime/internal/base/status.h"

namespace gangway {

absl::StatusOr<DenseDeviceTensor> DenseDeviceTensor::From(DenseTensor tensor) {
  if (!tensor.device().is_added()) {
    return internal::InvalidArgument(tensor.dtype(), ToString(tensor.shape()), " is on ",
                                     tensor.device(), ". Convert it to dense_device.");
  }
  return DenseDeviceTensor(std::move(tensor));
}

absl::StatusOr<DenseDeviceTensor> DenseDeviceTensor::Create(Ref<Buffer> buffer, DType dtype,
                                                            Layout layout, size_t byte_offset) {
  GW_ASSIGN_OR_RETURN(DenseTensor tensor, DenseTensor::Create(std::move(buffer), dtype,
                                                              std::move(layout), byte_offset));
  return From(std::move(tensor));
}

}  // namespace gangway
