// GPU tensors and legacy tensors on the same memory.
#include <catch2/generators/catch_generators.hpp>
#include <optional>

#include "tests/gpu_runtime/layouts.h"
#include "tests/gpu_runtime/variant_runtime.h"

namespace gangway::test {
namespace {

const void* GpuAddress(Runtime& runtime, const TensorHandle& tensor) {
  return Ok(runtime.Get<DenseGpuTensor>(tensor, {.copy = CopyPolicy::kNever})).data();
}

// Why the reference plugin cannot take a view as it is.
std::optional<CopyReason> Obstacle(const DenseTensor& view) {
  if (view.layout().has_negative_stride()) return CopyReason::kNegativeStrides;
  if (view.byte_offset() % std::max(BitWidth(view.dtype()) / 8, 1) != 0)
    return CopyReason::kMisaligned;
  return std::nullopt;
}

TEST_CASE_METHOD(GpuTest, "a GPU tensor is shared with a plugin, or copied once for a reason") {
  const auto runtime = NewRuntime({"reference"});
  for (const DType dtype : DenseDTypes()) {
    const DenseGpuTensor block = Upload(*runtime, ViewCase::Block(dtype));
    if (dtype == DType::kHandle) {
      Fails(runtime->Get(ViewCases(dtype)[0].Of(block), "reference"), {"cannot hold"});
      continue;
    }
    for (const ViewCase& view : ViewCases(dtype)) {
      INFO(view.Describe());
      const DenseGpuTensor tensor = view.Of(block);
      runtime->ResetReport();
      const TensorHandle result =
          Queue(*runtime, "ref.Identity", {runtime->Convert(tensor, "reference")});
      const void* address = GpuAddress(*runtime, result);
      const Report report = runtime->report();
      CHECK(report.host_syncs == 0);
      if (const std::optional<CopyReason> reason = Obstacle(tensor)) {
        CHECK(CountCopies(report) == 1);
        CHECK(CountCopies(report, *reason) == 1);
        Fails(runtime->Get(tensor, "reference", {.copy = CopyPolicy::kNever}), {Name(*reason)});
      } else {
        CHECK(CountCopies(report) == 0);
        CHECK(address == tensor.data());
      }
      view.Check(Fetch(*runtime, result));
    }
  }
}

TEST_CASE_METHOD(GpuTest, "a lent buffer's owner is released once, after the last of both sides") {
  const VariantRuntime with(
      *this, GENERATE(Variant::kUnchanged, Variant::kHiddenStream, Variant::kHiddenAndImmutable));
  Runtime& runtime = *with.runtime;
  const Releases releases;
  TensorHandle sides[2] = {AsForeign(runtime, *gpu, releases, Iota({4}))};
  sides[1] = runtime.Get(sides[0], "variant");
  CHECK(GpuAddress(runtime, sides[1]) == GpuAddress(runtime, sides[0]));

  const int first = GENERATE(0, 1);
  sides[first] = {};
  Ok(runtime.Synchronize());
  CHECK(releases.count() == 0);
  CHECK(Read(runtime, Queue(runtime, "var.Add", {sides[!first], sides[!first]})) ==
        Floats{0, 2, 4, 6});
  sides[!first] = {};
  Ok(runtime.Synchronize());
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(SimulatorTest, "a plugin's result is freed once, after the last of both sides") {
  const VariantRuntime with(
      *this, GENERATE(Variant::kUnchanged, Variant::kHiddenStream, Variant::kHiddenAndImmutable));
  Runtime& runtime = *with.runtime;
  const TensorHandle input = Upload(runtime, Iota({4}), kGpu1);
  TensorHandle sides[2] = {Queue(runtime, "var.Add", {input, input})};
  sides[1] = runtime.Get<DenseGpuTensor>(sides[0], {.copy = CopyPolicy::kNever});
  CHECK(Ok(sides[1].Await()).device() == kGpu1);
  CHECK(GpuAddress(runtime, runtime.Convert(sides[1], "variant")) == GpuAddress(runtime, sides[0]));

  const int first = GENERATE(0, 1);
  sides[first] = {};
  Ok(runtime.Synchronize());
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 0);
  CHECK(Read(runtime, sides[!first]) == Floats{0, 2, 4, 6});
  sides[!first] = {};
  Ok(runtime.Synchronize());
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 1);
}

TEST_CASE_METHOD(GpuTest, "an owner is released once when the plugin refuses the op") {
  const auto runtime = NewRuntime({"reference"});
  const Releases releases;
  Fails(runtime->Execute("ref.Add", {AsForeign(*runtime, *gpu, releases, Iota({4})), Iota({3})})
            .Await(),
        {"ref.Add", "shape"});
  Ok(runtime->Synchronize());
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(GpuTest, "a plugin's result outlives its runtime") {
  const TensorHandle result = [&]() -> TensorHandle {
    const auto runtime = NewRuntime({"reference"});
    return runtime->Get<DenseGpuTensor>(
        Queue(*runtime, "ref.Affine", {Upload(*runtime, Iota({3})), 2, 1}));
  }();
  CHECK(Read(*NewRuntime(), result) == Floats{1, 3, 5});
}

TEST_CASE_METHOD(GpuTest, "a legacy host tensor reaches the GPU in one upload") {
  const auto runtime = NewRuntime({"reference"});
  const TensorHandle legacy =
      Queue(*runtime, "ref.Transpose", {Queue(*runtime, "ref.Affine", {Iota({2, 2}), 2, 1})});
  runtime->ResetReport();
  const auto on_gpu = Ok(runtime->Get<DenseGpuTensor>(legacy));
  const Report report = runtime->report();
  CHECK(CountCopies(report) == 1);
  CHECK(CountCopies(report, CopyReason::kOtherDevice) == 1);
  CHECK(report.bytes_copied == 16);
  CHECK(report.host_syncs == 0);
  CHECK(Read(*runtime, on_gpu) == Floats{1, 5, 3, 7});
}

TEST_CASE_METHOD(GpuTest, "a plugin shares pinned and managed memory where it can address them") {
  const auto runtime = NewRuntime({"reference"});
  const DenseHostTensor pinned = CopyInto(Ok(gpu->PinnedAllocator()), Iota({3}));
  const DenseHostTensor managed = CopyInto(Ok(gpu->ManagedAllocator(kGpu0)), Iota({3}));
  CHECK(Fetch(*runtime, Queue(*runtime, "ref.Identity", {pinned})).data() == pinned.data());
  // Each write shows on the other device.
  for (const Device device : {kGpu0, Device::Cpu(), kGpu0}) {
    Queue(*runtime, "ref.AddInPlace", {managed, managed}, {.device = device});
  }
  const DenseHostTensor result = Fetch(*runtime, managed);
  CHECK(result.data() == managed.data());
  CHECK(Ok(result.ToVector<float>()) == Floats{0, 8, 16});
  CHECK(runtime->report().bytes_copied == 0);
}

TEST_CASE_METHOD(GpuTest, "an op with no GPU kernel runs on the host, unless that is forbidden") {
  const auto runtime = NewRuntime({"reference"});
  const TensorHandle input = Upload(*runtime, Iota({4}));
  CHECK(Read(*runtime, Queue(*runtime, "ref.Sum", {input})) == Floats{6});
  CHECK(CountCopies(runtime->report(), CopyReason::kNoDeviceKernel) == 1);
  Fails(NewRuntime({"reference"}, {.policy = {.allow_host_placement = false}})
            ->Execute("ref.Sum", {input})
            .Await(),
        {"ref.Sum", "allow_host_placement"});
}

TEST_CASE_METHOD(SimulatorTest, "sharing an empty tensor with a plugin makes no driver call") {
  const VariantRuntime with(*this, GENERATE(Variant::kUnchanged, Variant::kHiddenAndImmutable));
  Runtime& runtime = *with.runtime;
  const DenseGpuTensor empty = Upload(runtime, Iota({0, 2}), kGpu1);
  const CallCounter calls(runtime);
  const TensorHandle shared = runtime.Convert(empty, "variant");
  CHECK(Ok(shared.Await()).device() == kGpu1);
  CHECK(Fetch(runtime, shared).shape() == Dims{0, 2});
  CHECK(calls.count() == 0);
}

}  // namespace
}  // namespace gangway::test
