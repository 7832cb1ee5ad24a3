// A dense tensor in a GPU's memory.
#ifndef GANGWAY_GPU_TENSOR_H_
#define GANGWAY_GPU_TENSOR_H_

#include <string_view>
#include <utility>

#include "gangway/dense_tensor.h"

namespace gangway {

// Its bytes may still be on their way: touch them only in work given to Stream::Submit.
class DenseGpuTensor : public DenseTensor {
 public:
  static constexpr std::string_view kTypeName = "dense_gpu";

  static absl::StatusOr<DenseGpuTensor> Create(Ref<Buffer> buffer, DType dtype, Layout layout,
                                               size_t byte_offset = 0);
  // Fails for host memory.
  static absl::StatusOr<DenseGpuTensor> From(DenseTensor tensor);

 private:
  explicit DenseGpuTensor(DenseTensor tensor) : DenseTensor(std::move(tensor)) {}
};

}  // namespace gangway

#endif  // GANGWAY_GPU_TENSOR_H_
