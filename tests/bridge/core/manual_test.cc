// The snippets of docs/embedding.md and docs/gpu.md.
#include <cuda.h>

#include "tests/support/gpu.h"

namespace gangway::test {
namespace {

TEST_CASE("the manual's native kernel takes float32 and declines the rest") {
  const auto runtime = MakeRuntime({});
  const auto negate = [](KernelCall& call) -> absl::StatusOr<Values> {
    const absl::StatusOr<AnyTensor> seen = call.Peek(call.args().at(0));
    if (!seen.ok() || seen->dtype() != DType::kFloat32) return Decline();
    const DenseTensor x = call.Dense(call.args()[0]).value();
    std::vector<float> values = DenseHostTensor::From(x)->ToVector<float>().value();
    for (float& value : values) value = -value;
    return Values{DenseHostTensor::FromValues<float>(x.shape(), values)};
  };
  const absl::Status added = runtime->AddKernel("tf.Neg", negate);
  Ok(added);
  CHECK(Read(*runtime, runtime->Execute("tf.Neg", {Host({2}, {1, -2})})[0]) == Floats{-1, 2});
  Fails(runtime->ExecuteSync("tf.Neg", {Host<int32_t>({1}, {1})}), {"tf.Neg"});
}

TEST_CASE("the manual's program runs an op on a GPU") {
  const DenseHostTensor input = Host({2}, {1, -2});
  const GpuOptions options = {.driver = "simulated"};

  const Ref<Gpu> gpu = Gpu::Open(options).value();
  const std::unique_ptr<Runtime> runtime = Runtime::Create({.gpu = gpu}).value();

  const TensorHandle x = runtime->Convert(input, "dense_gpu", {.device = Device::Gpu(0)});
  const TensorHandle y = runtime->Execute("tf.Relu", {x})[0];
  const absl::StatusOr<DenseHostTensor> result = runtime->Get<DenseHostTensor>(y);
  CHECK(Ok(y.Await()).device() == kGpu0);
  CHECK(Ok(Ok(result).ToVector<float>()) == Floats{1, 0});
}

TEST_CASE_METHOD(SimulatorTest, "the manual's device work is ordered by Submit") {
  const auto launch_my_kernel = [](void* stream, const DenseTensor& in, const DenseTensor& out) {
    const CUresult result = cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(out.data()),
                                              reinterpret_cast<CUdeviceptr>(in.data()),
                                              in.size_bytes(), static_cast<CUstream>(stream));
    return result == CUDA_SUCCESS ? absl::OkStatus() : absl::InternalError("the copy failed");
  };
  const auto runtime = NewRuntime();
  const DenseGpuTensor in = Upload(*runtime, Host({2}, {1, 2}));
  const DenseGpuTensor out = Upload(*runtime, Host({2}, {0, 0}));
  const Ref<Stream> stream = Ok(gpu->CreateStream(kGpu0));
  const absl::StatusOr<Ref<Event>> queued =
      stream->Submit({{in.buffer().get(), Access::kRead}, {out.buffer().get(), Access::kWrite}},
                     [&] { return launch_my_kernel(stream->native(), in, out); });
  Ok(queued);
  CHECK(Read(*runtime, out) == Floats{1, 2});
}

}  // namespace
}  // namespace gangway::test
