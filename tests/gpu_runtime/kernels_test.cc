// The native kernels and views on a GPU.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <limits>
#include <random>

#include "gangway/views.h"
#include "gpu_runtime/src/kernels/common.h"
#include "host_runtime/internal/base/status.h"
#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

// A NaN's payload may differ between devices, and nothing else may.
bool SameFloats(const Floats& a, const Floats& b) {
  return std::ranges::equal(a, b, [](float x, float y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  });
}

DenseHostTensor AwkwardFloats(int64_t count, unsigned seed) {
  using Limits = std::numeric_limits<float>;
  const Floats special = {0.0F,
                          -0.0F,
                          Limits::infinity(),
                          -Limits::infinity(),
                          Limits::max(),
                          Limits::quiet_NaN(),
                          Limits::denorm_min()};
  Floats values = Ok(Pattern(DType::kFloat32, {count}, seed).ToVector<float>());
  for (size_t i = 0; i < 49 && i < values.size(); ++i)
    values[i] = special[seed == 1 ? i % 7 : i / 7];
  return Host({count}, values);
}

TEST_CASE_METHOD(GpuTest, "the GPU kernels give the host's bits at any length and alignment") {
  constexpr int64_t kLongest = 70'001;
  const auto runtime = NewRuntime();
  const DenseHostTensor a = AwkwardFloats(kLongest, 1);
  const DenseHostTensor b = AwkwardFloats(kLongest, 2);
  const DenseGpuTensor gpu_a = Upload(*runtime, a);
  const DenseGpuTensor gpu_b = Upload(*runtime, b);
  const std::pair<int64_t, int64_t> parts[] = {{0, 1},   {0, 3},    {0, 4},        {0, 257},
                                               {1, 257}, {4, 1027}, {0, kLongest}, {1, 17'000}};
  for (const std::string_view op : {"tf.AddV2", "tf.Mul", "tf.Relu"}) {
    for (const auto& [start, count] : parts) {
      CAPTURE(op, start, count);
      const auto run = [&](const auto& x, const auto& y) {
        std::vector<Value> args = {Ok(Slice(x, 0, start, count))};
        if (op != "tf.Relu") args.emplace_back(Ok(Slice(y, 0, 0, count)));
        return Queue(*runtime, op, args);
      };
      const TensorHandle result = run(gpu_a, gpu_b);
      CHECK(Ok(result.Await<DenseGpuTensor>()).device() == kGpu0);
      CHECK(SameFloats(Read(*runtime, result), Read(*runtime, run(a, b))));
    }
  }
  CHECK(runtime->report().fallback_ops == 0);
}

TEST_CASE_METHOD(GpuTest, "the strided copy handles many blocks, and a high rank") {
  const auto runtime = NewRuntime();
  for (const std::vector<int64_t>& shape :
       {std::vector<int64_t>{131, 257}, std::vector<int64_t>(12, 2)}) {
    std::vector<int64_t> reversed(shape.size());
    for (size_t i = 0; i < shape.size(); ++i)
      reversed[i] = std::ssize(shape) - 1 - static_cast<int64_t>(i);
    const DenseHostTensor values = Iota(shape);
    const DenseGpuTensor copy = Upload(*runtime, Ok(Permute(Upload(*runtime, values), reversed)));
    CHECK(Read(*runtime, copy) == Ok(Ok(Permute(values, reversed)).ToVector<float>()));
  }
}

TEST_CASE("the kernels' divisor is exact") {
  std::mt19937_64 random(0);
  for (int i = 0; i < 10'000; ++i) {
    const int64_t value = std::max<int64_t>(static_cast<int64_t>(random() >> (1 + i % 63)), 1);
    const kernels::Divisor divisor = kernels::Divisor::Of(value);
    const int64_t any = static_cast<int64_t>(random() >> 1);
    for (const int64_t number : {any, any - any % value, value - 1, INT64_MAX}) {
      if (divisor.Divide(number) != number / value) FAIL(number << " / " << value);
    }
  }
}

TEST_CASE_METHOD(GpuTest, "tiled copies are right for every element size, edge and alignment") {
  const DType dtype = GENERATE(DType::kUInt8, DType::kFloat16, DType::kFloat32, DType::kFloat64,
                               DType::kComplex128);
  const auto runtime = NewRuntime();
  // Whole tiles, ragged ones, pixels either way round, and a plane that fits no vector.
  const std::vector<int64_t> shapes[] = {{1, 256, 128}, {2, 144, 272}, {2, 131, 261}, {2, 1008, 3},
                                         {2, 3, 1008},  {1, 6001, 3},  {1, 3, 6001},  {3, 49, 80},
                                         {3, 80, 49},   {1, 2, 8200},  {1, 200, 200}};
  std::mt19937 random(BitWidth(dtype));
  for (const std::vector<int64_t>& shape : shapes) {
    if (random() % kThinning != 0) continue;
    const DenseHostTensor values = Pattern(dtype, shape);
    const DenseGpuTensor on_gpu = Upload(*runtime, values);
    for (const bool whole : {true, false}) {
      const int64_t dim = random() % 2 == 0 ? 1 : 2;
      const int64_t step = std::array{1, 2, -1}[random() % 3];
      CAPTURE(dtype, shape, whole, dim, step);
      const auto view = [&](const auto& tensor) {
        const int64_t count = std::max<int64_t>((shape[dim] - 1) / std::abs(step), 1);
        const auto part = Ok(Slice(tensor, dim, step > 0 ? 1 : count, count, step));
        return Ok(Permute(whole ? tensor : part, {0, 2, 1}));
      };
      const bool same =
          BytesOf(Fetch(*runtime, Upload(*runtime, view(on_gpu)))) == BytesOf(view(values));
      CHECK(same);
    }
  }
}

TEST_CASE_METHOD(SimulatorTest,
                 "an op runs on its first GPU argument's device, and fetches the rest") {
  const auto runtime = NewRuntime();
  const DenseGpuTensor first = Upload(*runtime, Iota({3}), kGpu1);
  const TensorHandle other =
      GENERATE(true, false) ? TensorHandle(Iota({3})) : TensorHandle(Upload(*runtime, Iota({3})));
  runtime->ResetReport();
  const TensorHandle sum = Queue(*runtime, "tf.AddV2", {first, other});
  CHECK(Ok(sum.Await()).device() == kGpu1);
  CHECK(CountCopies(runtime->report(), CopyReason::kOtherDevice) == 1);
  CHECK(Read(*runtime, sum) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a view makes no driver call, and keeps its device in any context") {
  const auto runtime = NewRuntime();
  const DenseGpuTensor base = Upload(*runtime, Iota({2, 3}), kGpu1);
  const CallCounter calls(*runtime);
  std::vector<DenseGpuTensor> views;
  const auto make_views = [&] {
    views = {Ok(Reshape(base, {6})), Ok(Slice(base, 1, 2, 2, -1)), Ok(Permute(base, {1, 0})),
             Ok(Broadcast(base, {2, 2, 3})), Ok(Unfold(base, 1, 2, 1))};
    for (const DenseGpuTensor& view : views) {
      CHECK(view.device() == kGpu1);
      CHECK(view.buffer() == base.buffer());
    }
    return absl::OkStatus();
  };
  Ok(make_views());
  CHECK(calls.count() == 0);
  Ok(Ok(runtime->stream(kGpu0))->Submit({}, make_views));
  CHECK(Read(*runtime, views[1]) == Floats{2, 1, 5, 4});
  CHECK(Read(*runtime, views[4]) == Floats{0, 1, 1, 2, 3, 4, 4, 5});
}

TEST_CASE_METHOD(GpuTest, "an embedder's GPU kernel queues driver work of its own") {
  const auto fill = reinterpret_cast<decltype(&cuMemsetD8Async)>(EntryPoint("cuMemsetD8Async"));
  const auto kernel = [fill](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, call.context().stream());
    GW_ASSIGN_OR_RETURN(DenseTensor out, call.context().Allocate(DType::kUInt8, {3}));
    const auto enqueue = [&] {
      const CUresult result = fill(reinterpret_cast<CUdeviceptr>(out.data()), 7, out.size_bytes(),
                                   static_cast<CUstream>(stream->native()));
      return result == CUDA_SUCCESS ? absl::OkStatus() : absl::InternalError("no fill");
    };
    GW_RETURN_IF_ERROR(stream->Submit({{out.buffer().get(), Access::kWrite}}, enqueue).status());
    return Values{DenseGpuTensor::From(std::move(out))};
  };
  const auto runtime = NewRuntime();
  Ok(runtime->AddKernel("my.Sevens", kernel, {.on_gpu = true}));
  const TensorHandle sevens =
      Queue(*runtime, "my.Sevens", {}, {.device = kGpu0, .stream = Ok(gpu->CreateStream(kGpu0))});
  CHECK(Read<uint8_t>(*runtime, sevens) == std::vector<uint8_t>{7, 7, 7});
}

}  // namespace
}  // namespace gangway::test
