// Copies to, from, within and between GPUs.
#include <catch2/generators/catch_generators.hpp>

#include "gangway/views.h"
#include "tests/gpu_runtime/helpers.h"
#include "tests/gpu_runtime/layouts.h"

namespace gangway::test {
namespace {

// Slots of 64 bytes, so that small tensors take many chunks.
constexpr size_t kTinyStaging = 1024;

TEST_CASE("every dtype and layout survives an upload, a copy on the device and a download") {
  const GpuTest test({.staging_bytes = kTinyStaging});
  const auto runtime = test.NewRuntime();
  for (const DType dtype : DenseDTypes()) {
    const DenseHostTensor block = ViewCase::Block(dtype);
    const DenseGpuTensor gpu_block = Upload(*runtime, block);
    for (const ViewCase& view : ViewCases(dtype)) {
      INFO(view.Describe());
      for (const DenseGpuTensor& copy :
           {Upload(*runtime, view.Of(block)), Upload(*runtime, view.Of(gpu_block))}) {
        CHECK(copy.device() == kGpu0);
        CHECK(copy.layout().is_compact());
        CHECK(copy.buffer() != gpu_block.buffer());
        view.Check(Fetch(*runtime, copy));
      }
      view.Check(Fetch(*runtime, view.Of(gpu_block)));
    }
  }
}

TEST_CASE_METHOD(GpuTest, "every layout goes to and from pinned memory") {
  const auto runtime = NewRuntime();
  const Ref<Allocator> pinned = Ok(gpu->PinnedAllocator());
  for (const DType dtype : {DType::kInt4, DType::kUInt8, DType::kFloat32, DType::kComplex128}) {
    const DenseHostTensor block = CopyInto(pinned, ViewCase::Block(dtype));
    const DenseGpuTensor gpu_block = Upload(*runtime, block);
    for (const ViewCase& view : ViewCases(dtype)) {
      INFO(view.Describe());
      view.Check(Fetch(*runtime, Upload(*runtime, view.Of(block))));
      const auto copy =
          Ok(runtime->Get<DenseHostTensor>(view.Of(gpu_block), {.allocator = pinned}));
      CHECK(copy.buffer()->memory_kind() == MemoryKind::kPinned);
      view.Check(copy);
    }
  }
}

TEST_CASE_METHOD(GpuTest, "a transfer is one recorded copy, and only a download is a host wait") {
  const auto runtime = NewRuntime();
  const auto on_gpu = Ok(runtime->Get<DenseGpuTensor>(Ok(Permute(Iota({3, 4}), {1, 0}))));
  for (const uint64_t waits : {0, 1}) {
    const Report report = runtime->ResetReport();
    CHECK(CountCopies(report) == 1);
    CHECK(CountCopies(report, CopyReason::kOtherDevice) == 1);
    CHECK(report.bytes_copied == 48);
    CHECK(report.host_syncs == waits);
    Fetch(*runtime, on_gpu);
  }
  Fails(runtime->Get<DenseGpuTensor>(Iota({3}), {.copy = CopyPolicy::kNever}),
        {"float32[3]", "gpu:0", "Allow a copy"});
  Fails(NewRuntime({}, {.policy = {.allow_host_syncs = false}})->Get<DenseHostTensor>(on_gpu),
        {"allow_host_syncs"});
}

TEST_CASE("every dtype and layout crosses between devices, with peer access or staged") {
  const SimulatorTest test({.staging_bytes = kTinyStaging});
  const bool peers = GENERATE(true, false);
  gw_sim_offer_peer_access(peers);
  const auto runtime = test.NewRuntime();
  for (const DType dtype : DenseDTypes()) {
    const DenseGpuTensor block = Upload(*runtime, ViewCase::Block(dtype), kGpu1);
    for (const ViewCase& view : ViewCases(dtype)) {
      INFO(view.Describe());
      const auto copy = Ok(runtime->Get<DenseGpuTensor>(view.Of(block), {.device = kGpu0}));
      CHECK(copy.device() == kGpu0);
      view.Check(Fetch(*runtime, copy));
    }
  }
  CHECK((gw_sim_call_count("cuMemcpyPeerAsync") != 0) == peers);
}

TEST_CASE_METHOD(SimulatorTest, "a copy within or between devices does not wait for its source") {
  gw_sim_offer_peer_access(GENERATE(true, false));
  const Device to = GENERATE(kGpu0, kGpu1);
  const auto runtime = NewRuntime();
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, Upload(*runtime, Iota({4})), to);
  CHECK(DriverWaits() == 0);
  CHECK(runtime->report().host_syncs == 0);
  const TensorHandle result = runtime->Convert(copy, kTypeOf<DenseHostTensor>);
  CHECK_FALSE(result.IsReady());
  hold.Release();
  CHECK(Read(*runtime, result) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(SimulatorTest, "an empty tensor makes no driver call") {
  const auto runtime = NewRuntime();
  for (const Device device : {kGpu0, kGpu1}) Upload(*runtime, Iota({1}), device);
  const CallCounter calls(*runtime);
  const DenseGpuTensor empty = Upload(*runtime, Iota({2, 0}));
  const DenseGpuTensor moved = Upload(*runtime, Upload(*runtime, empty), kGpu1);
  CHECK(moved.device() == kGpu1);
  const TensorHandle sum = Queue(*runtime, "tf.AddV2", {moved, moved});
  CHECK(Fetch(*runtime, sum).shape() == Dims{2, 0});
  CHECK(calls.count() == 0);
  CHECK(runtime->report().host_syncs == 0);
}

TEST_CASE("pageable transfers share one bounded pool, and queue for it without blocking") {
  const SimulatorTest test({.staging_bytes = kTinyStaging});
  const auto runtime = test.NewRuntime();
  const DenseHostTensor values = Pattern(DType::kUInt8, {4 * kTinyStaging});
  Hold hold(*runtime, kGpu0);
  std::vector<TensorHandle> uploads;
  for (const Device device : {kGpu0, kGpu0, kGpu1}) {
    uploads.push_back(runtime->Convert(values, kTypeOf<DenseGpuTensor>, {.device = device}));
  }
  CHECK_FALSE(uploads[0].IsReady());
  hold.Release();
  for (const TensorHandle& upload : uploads) {
    CHECK(BytesOf(Fetch(*runtime, upload)) == BytesOf(values));
  }
  // Every copy is of one slot, so their number gives the size of a slot.
  const uint64_t slot_bytes = 6 * values.size_bytes() / gw_sim_call_count("cuMemcpyAsync");
  CHECK(gw_sim_call_count("cuMemHostAlloc") * slot_bytes == kTinyStaging);
  CHECK(DriverWaits() == 0);
}

TEST_CASE_METHOD(SimulatorTest, "a download's continuation may wait for another download") {
  const auto runtime = NewRuntime();
  const TensorHandle on_gpu = Upload(*runtime, Iota({3}));
  Hold hold(*runtime, kGpu0);
  const Async<DenseHostTensor> second =
      runtime->Convert(on_gpu, kTypeOf<DenseHostTensor>)
          .Read()
          .Then([&](const AnyTensor& /*first*/) { return runtime->Get<DenseHostTensor>(on_gpu); });
  hold.Release();
  CHECK(Ok(Ok(second).ToVector<float>()) == Floats{0, 1, 2});
}

TEST_CASE_METHOD(SimulatorTest, "a pageable source may change as soon as its upload is queued") {
  const auto runtime = NewRuntime();
  const DenseHostTensor source = Iota({4});
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, source);
  *static_cast<float*>(Ok(source.MutableData())) = 9;
  hold.Release();
  CHECK(Read(*runtime, copy) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(SimulatorTest, "pinned memory is transferred directly, and outlives the copy") {
  const auto runtime = NewRuntime();
  const Ref<Allocator> pinned = Ok(gpu->PinnedAllocator());
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, CopyInto(pinned, Iota({4})));
  LetReleasesRun(*Ok(runtime->stream(kGpu0)));
  CHECK(gw_sim_call_count("cuMemFreeHost") == 0);
  hold.Release();
  const auto back = Ok(runtime->Get<DenseHostTensor>(copy, {.allocator = pinned}));
  CHECK(Ok(back.ToVector<float>()) == Floats{0, 1, 2, 3});
  CHECK(gw_sim_call_count("cuMemHostAlloc") == 2);
  CHECK(gw_sim_call_count("cuMemcpyAsync") == 2);
}

TEST_CASE_METHOD(SimulatorTest, "writing a pinned source directly waits for its upload") {
  const auto runtime = NewRuntime();
  const DenseHostTensor source = CopyInto(Ok(gpu->PinnedAllocator()), Iota({4}));
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, source);
  CHECK(BlocksOn(hold, [&] { *static_cast<float*>(Ok(source.MutableData())) = 9; }));
  CHECK(Read(*runtime, copy) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(GpuTest, "managed memory is shared between the host and its GPU") {
  const auto runtime = NewRuntime();
  const Ref<Allocator> managed = Ok(gpu->ManagedAllocator(kGpu0));
  const DenseHostTensor input = CopyInto(managed, Iota({4}));
  const auto on_gpu = Ok(runtime->Get<DenseGpuTensor>(input));
  CHECK(on_gpu.data() == input.data());
  const TensorHandle sum = Queue(*runtime, "tf.AddV2", {on_gpu, on_gpu}, {.allocator = managed});
  const DenseHostTensor result = Fetch(*runtime, sum);
  CHECK(result.data() == Ok(sum.Await<DenseGpuTensor>()).data());
  CHECK(Ok(result.ToVector<float>()) == Floats{0, 2, 4, 6});
  CHECK(runtime->report().bytes_copied == 0);
}

TEST_CASE_METHOD(SimulatorTest,
                 "the host sees managed memory only after the device has written it") {
  const auto runtime = NewRuntime();
  const DenseGpuTensor input = Upload(*runtime, Iota({4}));
  Hold hold(*runtime, kGpu0);
  const TensorHandle sum =
      Queue(*runtime, "tf.AddV2", {input, input}, {.allocator = Ok(gpu->ManagedAllocator(kGpu0))});
  const TensorHandle on_host = runtime->Convert(sum, kTypeOf<DenseHostTensor>);
  CHECK_FALSE(on_host.IsReady());
  hold.Release();
  CHECK(Read(*runtime, on_host) == Floats{0, 2, 4, 6});
  CHECK(runtime->report().host_syncs == 1);
  CHECK(Read(*runtime, Upload(*runtime, on_host, kGpu1)) == Floats{0, 2, 4, 6});
}

}  // namespace
}  // namespace gangway::test
