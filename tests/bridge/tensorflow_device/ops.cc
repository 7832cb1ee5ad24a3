// The test device's float32 AddV2 and Mul. They queue Gangway's own kernels on TensorFlow's compute
// stream and return at once. They do not broadcast.
#include <cstdint>
#include <cstdio>
#include <memory>
#include <vector>

#include "bodies.h"
#include "gpu.h"
#include "tensorflow/c/kernels.h"

namespace gangway::test_device {
namespace {

using StatusPtr = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using TensorPtr = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

TensorPtr Input(TF_OpKernelContext* context, int index, TF_Status* status) {
  TF_Tensor* tensor = nullptr;
  TF_GetInput(context, index, &tensor, status);
  return {tensor, TF_DeleteTensor};
}

std::vector<int64_t> ShapeOf(const TensorPtr& tensor) {
  std::vector<int64_t> shape(TF_NumDims(tensor.get()));
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    shape[dim] = TF_Dim(tensor.get(), static_cast<int>(dim));
  }
  return shape;
}

void Launch(CUfunction Gpu::* kernel, TF_OpKernelContext* context, TF_Status* status) {
  const TensorPtr a = Input(context, 0, status);
  if (a == nullptr) return;
  const TensorPtr b = Input(context, 1, status);
  if (b == nullptr) return;
  const std::vector<int64_t> shape = ShapeOf(a);
  if (shape != ShapeOf(b)) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, "the test device's kernels need equal shapes");
    return;
  }
  const TensorPtr out(
      TF_AllocateOutput(context, 0, TF_FLOAT, shape.data(), static_cast<int>(shape.size()),
                        TF_TensorByteSize(a.get()), status),
      TF_DeleteTensor);
  const int64_t count = TF_TensorElementCount(a.get());
  if (out == nullptr || count == 0) return;
  SP_Stream stream = TF_GetStream(context, status);
  if (stream == nullptr) return;

  // TensorFlow's tensors are aligned well enough for groups of four.
  kernels::ElementwiseArgs args = {.a = static_cast<const float*>(TF_TensorData(a.get())),
                                   .b = static_cast<const float*>(TF_TensorData(b.get())),
                                   .out = static_cast<float*>(TF_TensorData(out.get())),
                                   .vectors = count / 4,
                                   .scalars = count % 4};
  void* params[] = {&args};
  const auto blocks = static_cast<unsigned>(args.vectors / args.kBlockItems + 1);
  const CurrentContext current(*stream->gpu);
  Check(Cuda().cuLaunchKernel(stream->gpu->*kernel, blocks, 1, 1, kernels::kBlockThreads, 1, 1, 0,
                              stream->stream, params, nullptr),
        status);
}

template <CUfunction Gpu::* kKernel>
void Register(const char* op) {
  const auto compute = [](void* /*state*/, TF_OpKernelContext* context) {
    const StatusPtr status(TF_NewStatus(), TF_DeleteStatus);
    Launch(kKernel, context, status.get());
    if (TF_GetCode(status.get()) != TF_OK) TF_OpKernelContext_Failure(context, status.get());
  };
  const StatusPtr status(TF_NewStatus(), TF_DeleteStatus);
  TF_KernelBuilder* builder = TF_NewKernelBuilder(op, "GPU", nullptr, compute, nullptr);
  TF_KernelBuilder_TypeConstraint(builder, "T", TF_FLOAT, status.get());
  TF_RegisterKernelBuilder(op, builder, status.get());
  if (TF_GetCode(status.get()) != TF_OK) {
    std::fprintf(stderr, "tensorflow_device has no %s: %s\n", op, TF_Message(status.get()));
  }
}

}  // namespace
}  // namespace gangway::test_device

[[gnu::visibility("default")]] void TF_InitKernel() {
  using gangway::test_device::Gpu;
  gangway::test_device::Register<&Gpu::add>("AddV2");
  gangway::test_device::Register<&Gpu::mul>("Mul");
}
