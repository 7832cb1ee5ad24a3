// What the device allocator keeps, and what an op costs in driver calls.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

// A multiple of the chunks in which a real pool grows.
constexpr size_t kRetained = size_t{256} << 20;

struct KeepingMemory : SimulatorTest {
  KeepingMemory() : SimulatorTest(GpuOptions()) {}
};

TEST_CASE("freed memory is kept up to retained_bytes, however much is live") {
  const GpuTest test({.retained_bytes = kRetained});
  const Ref<Stream> stream = Ok(test.gpu->CreateStream(kGpu0));
  const Ref<Allocator> allocator = Ok(test.gpu->DeviceAllocator(kGpu0));
  const auto allocate = [&](size_t size) {
    return Ok(Buffer::Allocate(size, allocator, stream.get()));
  };
  const Ref<Buffer> weights = allocate(2 * kRetained);
  const auto idle_bytes = [&] {
    test.gpu->Reclaim();
    Ok(stream->Synchronize());
    CUmemoryPool pool = nullptr;
    cuuint64_t reserved = 0;
    Ok(stream->Submit({}, [&] {
      reinterpret_cast<decltype(&cuPointerGetAttribute)>(test.EntryPoint("cuPointerGetAttribute"))(
          &pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
          reinterpret_cast<CUdeviceptr>(weights->data()));
      reinterpret_cast<decltype(&cuMemPoolGetAttribute)>(test.EntryPoint("cuMemPoolGetAttribute"))(
          pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
      return absl::OkStatus();
    }));
    REQUIRE(reserved >= weights->size());
    return reserved - weights->size();
  };
  allocate(kRetained / 2);
  CHECK(idle_bytes() >= kRetained / 2);
  allocate(4 * kRetained);
  CHECK(idle_bytes() <= kRetained);
}

TEST_CASE_METHOD(KeepingMemory, "a native op makes four driver calls, or five on your stream") {
  const bool adopted = GENERATE(false, true);
  const Ref<Stream> own = Ok(gpu->CreateStream(kGpu0));
  const Ref<Stream> stream =
      adopted ? Ok(gpu->AdoptStream(kGpu0, own->native(), std::make_shared<Ref<Stream>>(own)))
              : own;
  const auto runtime = NewRuntime({}, {.streams = {stream}});
  const TensorHandle x = Upload(*runtime, Iota({256}));
  Ok(runtime->Synchronize());
  const auto calls_of_an_op = [&] {
    const uint64_t before = gw_sim_call_count(nullptr);
    Ok(Now(*runtime, "tf.AddV2", {x, x}).Await());
    LetReleasesRun(*stream);
    return gw_sim_call_count(nullptr) - before;
  };
  for (int i = 0; i < 3; ++i) calls_of_an_op();
  CHECK(calls_of_an_op() == (adopted ? 5 : 4));
}

TEST_CASE_METHOD(KeepingMemory, "a freed block goes only to the stream that it was freed on") {
  const auto runtime = NewRuntime();
  const Ref<Allocator> allocator = Ok(gpu->DeviceAllocator(kGpu0));
  const Ref<Stream> first = Ok(gpu->CreateStream(kGpu0));
  const Ref<Stream> second = Ok(gpu->CreateStream(kGpu0));
  const void* freed = Ok(Buffer::Allocate(64, allocator, first.get()))->data();
  LetReleasesRun(*first);
  CHECK(Ok(Buffer::Allocate(64, allocator, second.get()))->data() != freed);
  CHECK(Ok(Buffer::Allocate(64, allocator, first.get()))->data() == freed);
}

TEST_CASE_METHOD(KeepingMemory, "a small download that is waited for is not polled") {
  const auto runtime = NewRuntime();
  const TensorHandle x = Upload(*runtime, Iota({4}));
  const CallOptions options = {.allocator =
                                   GENERATE(true, false) ? Ok(gpu->PinnedAllocator()) : nullptr};
  Ok(runtime->Synchronize());
  const uint64_t queries = gw_sim_call_count("cuEventQuery");
  Hold hold(*runtime, kGpu0);
  CHECK(BlocksOn(hold, [&] {
    CHECK(Ok(Ok(runtime->Get<DenseHostTensor>(x, options)).ToVector<float>()) ==
          Floats{0, 1, 2, 3});
  }));
  CHECK(gw_sim_call_count("cuEventQuery") == queries);
}

TEST_CASE_METHOD(KeepingMemory, "a returned export waits for the device until a later call") {
  auto runtime = NewRuntime();
  const Releases releases;
  const TensorHandle other = Upload(*runtime, Iota({2}));
  const Ref<Stream> stream = Ok(runtime->stream(kGpu0));
  DLManagedTensorVersioned* exported =
      Ok(runtime->ToDLPack(AsForeign(*runtime, *gpu, releases, Iota({2}))));
  const std::string_view call = GENERATE("an export", "Synchronize", "the end", "the end, first");
  CAPTURE(call);
  if (call == "the end, first") runtime = nullptr;
  exported->deleter(exported);
  LetReleasesRun(*stream);
  if (runtime) CHECK(gw_sim_call_count("cuCtxRecordEvent") == 0);
  if (call == "Synchronize") Ok(runtime->Synchronize());
  if (call == "the end") runtime = nullptr;
  if (call == "an export") {
    exported = Ok(runtime->ToDLPack(other));
    exported->deleter(exported);
  }
  while (releases.count() == 0) std::this_thread::yield();
  CHECK(gw_sim_call_count("cuCtxRecordEvent") == 1);
}

TEST_CASE("an embedder that may be capturing chooses when a returned export is released") {
  std::atomic<int> asked = 0;
  const GpuTest test({.may_release_returned = [&] { return ++asked, false; }});
  const auto runtime = test.NewRuntime();
  const Releases releases;
  DLManagedTensorVersioned* exported =
      Ok(runtime->ToDLPack(AsForeign(*runtime, *test.gpu, releases, Iota({2}))));
  exported->deleter(exported);
  Ok(runtime->Synchronize());
  CHECK(asked > 0);
  CHECK(gw_sim_call_count("cuCtxRecordEvent") == 0);
  CHECK(releases.count() == 0);
  test.gpu->ReleaseReturned();
  Ok(runtime->Synchronize());
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(KeepingMemory, "a stream that is being captured is refused, and left unharmed") {
  const bool blocking = GENERATE(false, true);
  const Ref<Stream> own = Ok(gpu->CreateStream(kGpu0));
  CUstream native = nullptr;
  Ok(own->Run([&] {
    CHECK(cuStreamCreate(&native, blocking ? 0 : CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
    return absl::OkStatus();
  }));
  {
    // The default stream would join the capture of a blocking one.
    const CallOptions on_it = {.stream = Ok(gpu->AdoptStream(kGpu0, blocking ? nullptr : native))};
    const auto runtime = NewRuntime({"reference"});
    const TensorHandle x = Upload(*runtime, Iota({3}));
    TensorHandle from_before = Now(*runtime, "tf.Relu", {x}, on_it);
    Ok(runtime->Synchronize());

    REQUIRE(cuStreamBeginCapture(native, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
    for (const char* op : {"tf.AddV2", "ref.Add"}) {
      Fails(runtime->ExecuteSync(op, {x, x}, {}, on_it), {op, "being captured"});
      CHECK(Read(*runtime, Now(*runtime, op, {x, x})) == Floats{0, 2, 4});
    }
    from_before = {};
    Ok(runtime->Synchronize());
    CUgraph graph = nullptr;
    REQUIRE(cuStreamEndCapture(native, &graph) == CUDA_SUCCESS);
    size_t nodes = 1;
    CHECK(cuGraphGetNodes(graph, nullptr, &nodes) == CUDA_SUCCESS);
    CHECK(nodes == 0);
    cuGraphDestroy(graph);
  }
  gpu->Reclaim();
  cuStreamDestroy(native);
}

}  // namespace
}  // namespace gangway::test
