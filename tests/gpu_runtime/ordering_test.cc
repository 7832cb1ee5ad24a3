// Order between streams, and how long memory lives. Holding a stream shows that the host does not
// wait for it, and leaves the checker no accidental order.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/gpu_runtime/variant_runtime.h"

namespace gangway::test {
namespace {

enum class Dropper { kThisThread, kOtherThread, kHostFunction };

// Drops `tensor`, which is a last reference.
void Drop(TensorHandle& tensor, Dropper dropper, Gpu& gpu) {
  const auto drop = [](void* handle) { *static_cast<TensorHandle*>(handle) = {}; };
  if (dropper == Dropper::kThisThread) return drop(&tensor);
  if (dropper == Dropper::kOtherThread) return std::thread(drop, &tensor).join();
  const Ref<Stream> stream = Ok(gpu.CreateStream(kGpu0));
  REQUIRE(cuLaunchHostFunc(static_cast<CUstream>(stream->native()), drop, &tensor) == CUDA_SUCCESS);
  Ok(stream->Synchronize());
}

TEST_CASE_METHOD(SimulatorTest, "a consumer waits on an event only if it is on another stream") {
  const auto runtime = NewRuntime();
  const bool same = GENERATE(true, false);
  const Ref<Stream> consumer = Ok(same ? runtime->stream(kGpu0) : gpu->CreateStream(kGpu0));
  Hold hold(*runtime, kGpu0);
  const TensorHandle x = Upload(*runtime, Iota({3}));
  const TensorHandle y = Queue(*runtime, "tf.Relu", {x}, {.stream = consumer});
  CHECK(gw_sim_call_count("cuStreamWaitEvent") == (same ? 0 : 1));
  CHECK(DriverWaits() == 0);
  hold.Release();
  CHECK(Read(*runtime, y) == Floats{0, 1, 2});
}

TEST_CASE_METHOD(SimulatorTest, "readers do not wait for each other, and a write waits for all") {
  const auto runtime = NewRuntime({"reference"});
  const Ref<Stream> slow = Ok(gpu->CreateStream(kGpu0));
  const TensorHandle x = Upload(*runtime, Iota({3}));
  Hold hold(slow);
  const TensorHandle before = Queue(*runtime, "tf.AddV2", {x, x}, {.stream = slow});
  CHECK(Read(*runtime, Queue(*runtime, "tf.Mul", {x, x})) == Floats{0, 1, 4});
  Queue(*runtime, "ref.AddInPlace", {x, x});
  hold.Release();
  CHECK(Read(*runtime, before) == Floats{0, 2, 4});
  CHECK(Read(*runtime, x) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest, "a first write on another stream waits for the allocation") {
  const Ref<Stream> allocating = Ok(gpu->CreateStream(kGpu0));
  const Ref<Stream> writing = Ok(gpu->CreateStream(kGpu0));
  const Hold hold(allocating);
  const auto buffer = Ok(Buffer::Allocate(8, Ok(gpu->DeviceAllocator(kGpu0)), allocating.get()));
  const Ref<Event> written = Ok(writing->Submit({{buffer.get(), Access::kWrite}}, [&] {
    cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(buffer->data()), 0, 8,
                    static_cast<CUstream>(writing->native()));
    return absl::OkStatus();
  }));
  CHECK_FALSE(Ok(written->IsDone()));
}

TEST_CASE_METHOD(SimulatorTest, "adopted memory is read after the work that RecordUse names") {
  const auto runtime = NewRuntime();
  const DenseGpuTensor tensor = AsForeign(*runtime, *gpu, Releases(), Iota({2}));
  const Ref<Stream> producer = Ok(gpu->CreateStream(kGpu0));
  Hold hold(producer);
  tensor.buffer()->RecordUse(Access::kWrite, Ok(producer->Submit({}, [&] {
                               cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(tensor.data()), 0, 8,
                                               static_cast<CUstream>(producer->native()));
                               return absl::OkStatus();
                             })));
  const TensorHandle read = Queue(*runtime, "tf.Relu", {tensor});
  hold.Release();
  CHECK(Read(*runtime, read) == Floats{0, 0});
}

TEST_CASE_METHOD(GpuTest, "a thousand alternating native and fallback ops neither copy nor wait") {
  const auto producer = NewRuntime();
  const auto runtime =
      NewRuntime({"reference"}, {.policy = {.allow_copies = false, .allow_host_syncs = false}});
  const TensorHandle ones = Upload(*producer, Host({2}, {1, 1}));
  TensorHandle x = Upload(*producer, Iota({2}));
  {
    std::optional<Hold> hold;
    if (simulated()) hold.emplace(*runtime, kGpu0);
    for (int i = 0; i < 500; ++i) {
      x = runtime->Execute("tf.AddV2", {x, ones})[0];
      x = runtime->Execute("ref.Affine", {x, 1, 2})[0];
    }
    Ok(x.Await());
    if (simulated()) CHECK(DriverWaits() == 0);
  }
  const Report report = runtime->report();
  CHECK(report.native_ops == 500);
  CHECK(report.fallback_ops == 500);
  CHECK(report.bytes_copied == 0);
  CHECK(report.host_syncs == 0);
  CHECK(Read(*producer, runtime->Get<DenseGpuTensor>(x)) == Floats{1500, 1501});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a foreign buffer goes back only when every stream is done with it") {
  const Dropper dropper =
      GENERATE(Dropper::kThisThread, Dropper::kOtherThread, Dropper::kHostFunction);
  const char* op = GENERATE("tf.AddV2", "ref.Add");
  const auto runtime = NewRuntime({"reference"});
  const Ref<Stream> slow = Ok(gpu->CreateStream(kGpu0));
  const Releases releases;
  TensorHandle foreign = AsForeign(*runtime, *gpu, releases, Iota({3}));
  CHECK(Read(*runtime, Queue(*runtime, op, {foreign, foreign})) == Floats{0, 2, 4});

  Hold hold(slow);
  const TensorHandle sum = Now(*runtime, op, {foreign, foreign}, {.stream = slow});
  Drop(foreign, dropper, *gpu);
  LetReleasesRun(*slow);
  CHECK(releases.count() == 0);
  hold.Release();
  Ok(runtime->Synchronize());
  CHECK(releases.count() == 1);
  CHECK(Read(*runtime, sum) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a plugin's result goes back only when our streams are done with it") {
  const Dropper dropper =
      GENERATE(Dropper::kThisThread, Dropper::kOtherThread, Dropper::kHostFunction);
  const VariantRuntime with(*this, GENERATE(Variant::kUnchanged, Variant::kHiddenAndImmutable));
  Runtime& runtime = *with.runtime;
  const TensorHandle input = Upload(runtime, Iota({3}));
  TensorHandle result = Now(runtime, "var.Add", {input, input});
  const Ref<Stream> slow = Ok(gpu->CreateStream(kGpu0));
  Hold hold(slow);
  const TensorHandle read = Now(runtime, "tf.Relu", {result}, {.stream = slow});
  Drop(result, dropper, *gpu);
  LetReleasesRun(*slow);
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 0);
  hold.Release();
  Ok(runtime.Synchronize());
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 1);
  CHECK(Read(runtime, read) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest,
                 "our memory is reused only when the plugin's stream is done with it") {
  const Dropper dropper =
      GENERATE(Dropper::kThisThread, Dropper::kOtherThread, Dropper::kHostFunction);
  const Variant variant = GENERATE(Variant::kUnchanged, Variant::kHiddenAndImmutable);
  const auto arena = MakeRef<Arena>(*gpu, 2);
  const VariantRuntime with(*this, variant, {.allocators = {arena}});
  Runtime& runtime = *with.runtime;
  TensorHandle input = Upload(runtime, Iota({3}));
  Ok(runtime.Synchronize());

  // The plugin's stream follows this one, whether it is hidden or given.
  Hold hold(with.streams[0]);
  const TensorHandle sum = Now(runtime, "var.Add", {input, input}, {.stream = with.streams[0]});
  Drop(input, dropper, *gpu);
  LetReleasesRun(*with.streams[0]);
  CHECK(arena->in_use() == 1);
  CHECK(Read(runtime, Upload(runtime, Host({3}, {7, 7, 7}))) == Floats{7, 7, 7});
  hold.Release();
  Ok(runtime.Synchronize());
  CHECK(arena->in_use() == 0);
  CHECK(Read(runtime, sum) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a hidden stream costs a counted wait at the boundary, on a worker") {
  const VariantRuntime with(*this, Variant::kHiddenAndImmutable);
  Runtime& runtime = *with.runtime;
  Hold ours(runtime, kGpu0);
  Hold theirs(with.streams[0]);
  const TensorHandle input = Upload(runtime, Iota({3}));
  TensorHandle x = input;
  for (int i = 0; i < 10; ++i) x = runtime.Execute("var.Affine", {x, 1, 1})[0];
  const TensorHandle result = runtime.Execute("tf.AddV2", {x, x})[0];
  while (runtime.report().host_syncs == 0) std::this_thread::yield();
  CHECK_FALSE(x.IsReady());
  ours.Release();
  Ok(x.Await());
  CHECK_FALSE(result.IsReady());
  theirs.Release();
  Ok(result.Await());
  CHECK(runtime.report().host_syncs == 2);
  CHECK(Read(runtime, result) == Floats{20, 22, 24});
}

TEST_CASE_METHOD(SimulatorTest, "a hidden stream is refused where host waits are forbidden") {
  const VariantRuntime with(*this, GENERATE(Variant::kHiddenStream, Variant::kHiddenAndImmutable),
                            {.policy = {.allow_host_syncs = false}});
  Fails(with.runtime->Execute("var.Affine", {Upload(*with.runtime, Iota({3}))}).Await(),
        {"var.Affine", "allow_host_syncs"});
}

TEST_CASE_METHOD(SimulatorTest,
                 "a host op writes pinned memory only after its upload has read it") {
  const auto runtime = NewRuntime({"reference"});
  const TensorHandle pinned = CopyInto(Ok(gpu->PinnedAllocator()), Iota({3}));
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, pinned);
  const TensorHandle written = runtime->Execute("ref.AddInPlace", {pinned, pinned})[0];
  CHECK_FALSE(written.IsReady());
  hold.Release();
  CHECK(Read(*runtime, written) == Floats{0, 2, 4});
  CHECK(Read(*runtime, copy) == Floats{0, 1, 2});
}

TEST_CASE_METHOD(SimulatorTest,
                 "the host may use what a device has finished with, without a wait") {
  const bool allowed = GENERATE(true, false);
  const auto runtime = NewRuntime({"reference"}, {.policy = {.allow_host_syncs = allowed}});
  const TensorHandle pinned = CopyInto(Ok(gpu->PinnedAllocator()), Iota({3}));
  Hold hold(*runtime, kGpu0);
  const DenseGpuTensor copy = Upload(*runtime, pinned);
  if (!allowed) Fails(runtime->ExecuteSync("ref.AddInPlace", {pinned, Iota({3})}), {"host_syncs"});
  hold.Release();
  if (allowed) {
    Ok(runtime->Synchronize());
  } else {  // behind Gangway's back
    REQUIRE(cuStreamSynchronize(static_cast<CUstream>(Ok(runtime->stream(kGpu0))->native())) ==
            CUDA_SUCCESS);
  }
  Ok(runtime->ExecuteSync("ref.AddInPlace", {pinned, Iota({3})}));
  CHECK(runtime->report().host_syncs == 0);
  CHECK(Read(*runtime, pinned) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest, "every call leaves the thread's context as it was") {
  const int current = GENERATE(-1, 0, 1);
  CUcontext before = nullptr;
  if (current >= 0) REQUIRE(cuDevicePrimaryCtxRetain(&before, current) == CUDA_SUCCESS);
  REQUIRE(cuCtxSetCurrent(before) == CUDA_SUCCESS);
  const auto unchanged = [&] {
    CUcontext now = nullptr;
    return cuCtxGetCurrent(&now) == CUDA_SUCCESS && now == before;
  };
  {
    const VariantRuntime with(*this, Variant::kHiddenAndImmutable);
    CHECK(unchanged());
    TensorHandle x = Iota({3});
    for (const Device device : {kGpu0, kGpu1}) {
      x = Upload(*with.runtime, x, device);
      CHECK(unchanged());
      for (const char* op : {"tf.AddV2", "ref.Add", "var.Add"}) {
        x = Now(*with.runtime, op, {x, x});
        CHECK(unchanged());
        CHECK_FALSE(with.runtime->ExecuteSync(op, {x, Iota({2})}).ok());
        CHECK(unchanged());
      }
    }
    CHECK(Read(*with.runtime, x) == Floats{0, 64, 128});
    CHECK(unchanged());
  }
  gpu->Reclaim();
  gpu = nullptr;
  CHECK(unchanged());
  // Nothing was left under it on the stack either.
  cuCtxSetCurrent(nullptr);
  before = nullptr;
  CHECK(unchanged());
  if (current >= 0) cuDevicePrimaryCtxRelease(current);
}

}  // namespace
}  // namespace gangway::test
