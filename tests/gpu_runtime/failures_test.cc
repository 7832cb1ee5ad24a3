// Running out of memory, and losing a context.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/gpu_runtime/variant_runtime.h"

namespace gangway::test {
namespace {

TEST_CASE_METHOD(SimulatorTest,
                 "out of memory frees what only waits for an event, and tries again") {
  const char* op = GENERATE("tf.AddV2", "ref.Add");
  const bool sync = GENERATE(true, false);
  CAPTURE(op, sync);
  const auto runtime = NewRuntime({"reference"});
  const Ref<Stream> slow = Ok(gpu->CreateStream(kGpu0));
  const TensorHandle input = Upload(*runtime, Iota({256}));
  gw_sim_cap_memory(0, 3 * 1024);
  Hold hold(slow);
  // The second of the three buffers has no reference left, but `slow` still reads it.
  const TensorHandle kept = Now(*runtime, "tf.Relu", {Upload(*runtime, input)}, {.stream = slow});
  TensorHandle sum;
  const auto add = [&] {
    sum = (sync ? Now(*runtime, op, {input, input}) : Queue(*runtime, op, {input, input}));
  };
  CHECK(BlocksOn(hold, add, [&] { return runtime->report().host_syncs; }));
  CHECK(Read(*runtime, sum)[255] == 510);
  CHECK(Read(*runtime, kept)[255] == 255);
}

TEST_CASE_METHOD(SimulatorTest, "out of memory gets back what a hidden stream has finished with") {
  const VariantRuntime with(*this, Variant::kHiddenAndImmutable);
  Runtime& runtime = *with.runtime;
  gw_sim_cap_memory(0, 2 * 1024);
  Hold hold(with.streams[0]);
  const TensorHandle kept = Now(runtime, "var.Affine", {Upload(runtime, Iota({256}))});
  const auto attempts = [] { return gw_sim_call_count("cuMemAllocFromPoolAsync"); };
  TensorHandle uploaded;
  BlocksOn(hold, [&] { uploaded = Upload(runtime, Iota({256})); }, attempts);
  CHECK(Read(runtime, uploaded) == Read(runtime, kept));
}

TEST_CASE_METHOD(SimulatorTest, "out of memory fails that one op, and what depends on it") {
  const char* op = GENERATE("tf.AddV2", "ref.Add");
  const auto runtime = NewRuntime({"reference"});
  const TensorHandle large = Upload(*runtime, Iota({256}));
  const TensorHandle small = Upload(*runtime, Iota({2}));
  gw_sim_cap_memory(0, 1536);
  const TensorHandle failed = runtime->Execute(op, {large, large})[0];
  const TensorHandle dependant = runtime->Execute("tf.Relu", {failed})[0];
  CHECK(absl::IsResourceExhausted(failed.Await().status()));
  Fails(dependant.Await(), {op, "OUT_OF_MEMORY"});
  CHECK(absl::IsResourceExhausted(runtime->Get<DenseGpuTensor>(Iota({256})).status()));
  CHECK(Read(*runtime, Queue(*runtime, op, {small, small})) == Floats{0, 2});
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(SimulatorTest, "out of memory does not wait where host waits are forbidden") {
  const char* op = GENERATE("tf.AddV2", "ref.Add");
  const auto runtime = NewRuntime({"reference"}, {.policy = {.allow_host_syncs = false}});
  const Hold hold(*runtime, kGpu0);
  const TensorHandle input = Upload(*runtime, Iota({256}));
  gw_sim_cap_memory(0, 1024);
  CHECK(absl::IsResourceExhausted(runtime->Execute(op, {input, input}).Await().status()));
}

TEST_CASE_METHOD(SimulatorTest, "a chain of ops on one stream reuses memory with no host wait") {
  const auto runtime = NewRuntime({}, {.policy = {.allow_host_syncs = GENERATE(true, false)}});
  Hold hold(*runtime, kGpu0);
  TensorHandle x = Upload(*runtime, Iota({256}));
  gw_sim_cap_memory(0, 2 * 1024);
  for (int i = 0; i < 200; ++i) x = Now(*runtime, "tf.Relu", {x});
  const AnyTensor last = Ok(x.Await());
  CHECK(runtime->report().host_syncs == 0);
  CHECK(DriverWaits() == 0);
  hold.Release();
  CHECK(Read(*NewRuntime(), last)[255] == 255);
}

TEST_CASE("every error that ends a context says to restart") {
  const CUresult error =
      GENERATE(CUDA_ERROR_CONTAINED, CUDA_ERROR_TENSOR_MEMORY_LEAK, CUDA_ERROR_EXTERNAL_DEVICE);
  SimulatorTest test;
  {
    const Ref<Stream> stream = Ok(test.gpu->CreateStream(kGpu0));
    REQUIRE(gw_sim_poison_context(0, error));
    Fails(stream->Synchronize(), {"restart the process"});
  }
  test.gpu = nullptr;
  CHECK(test.TakeBackgroundErrors().size() == 1);
}

TEST_CASE("a transfer that dies with its GPU does not fail the next one on another") {
  SimulatorTest test;
  {
    const auto runtime = test.NewRuntime();
    const TensorHandle healthy = Upload(*runtime, Iota({3}));
    Ok(runtime->Synchronize());
    const Hold hold(*runtime, kGpu1);
    Upload(*runtime, Iota({3}), kGpu1);
    REQUIRE(gw_sim_poison_context(1, CUDA_ERROR_ILLEGAL_ADDRESS));
    test.gpu->Reclaim();
    CHECK(Read(*runtime, healthy) == Floats{0, 1, 2});
  }
  test.gpu = nullptr;
  for (const absl::Status& error : test.TakeBackgroundErrors()) {
    Fails(error, {"CUDA_ERROR_ILLEGAL_ADDRESS"});
  }
}

TEST_CASE("after a context error every pending value resolves to an error") {
  SimulatorTest test({.staging_bytes = 1024});
  gw_sim_offer_peer_access(GENERATE(true, false));
  const Releases releases;
  {
    const VariantRuntime with(test, GENERATE(Variant::kHiddenStream, Variant::kHiddenAndImmutable));
    Runtime& runtime = *with.runtime;
    const Ref<Allocator> pinned = Ok(test.gpu->PinnedAllocator());
    const TensorHandle foreign = AsForeign(runtime, *test.gpu, releases, Iota({4}));
    const Hold hold(runtime, kGpu0);
    const TensorHandle queued = Now(runtime, "ref.Affine", {Now(runtime, "tf.Relu", {foreign})});
    const auto to_host = [&](const TensorHandle& tensor, const CallOptions& options = {}) {
      return runtime.Convert(tensor, kTypeOf<DenseHostTensor>, options);
    };
    const std::vector<TensorHandle> pending = {
        to_host(queued),
        to_host(queued, {.allocator = pinned}),
        to_host(Upload(runtime, queued, kGpu1)),
        runtime.Execute("ref.Sum", {queued})[0],
        runtime.Execute("var.Affine", {queued})[0],
        runtime.Execute("tf.Relu", {to_host(queued)})[0],
        // Too large for the staging pool, so most of it has not been queued.
        runtime.Convert(Iota({1024}), kTypeOf<DenseGpuTensor>),
    };
    for (const TensorHandle& value : pending) CHECK_FALSE(value.IsReady());

    REQUIRE(gw_sim_poison_context(0, CUDA_ERROR_ILLEGAL_ADDRESS));
    for (const TensorHandle& value : pending) {
      INFO("value " << &value - pending.data());
      Fails(value.Await(), {"CUDA_ERROR_ILLEGAL_ADDRESS"});
    }
    for (const char* op : {"tf.Relu", "ref.Affine"}) {
      Fails(runtime.Execute(op, {foreign}).Await(), {op, "CUDA_ERROR_ILLEGAL_ADDRESS"});
    }
    Fails(runtime.Synchronize(), {"CUDA_ERROR_ILLEGAL_ADDRESS", "restart the process"});
    CHECK(Read(runtime, Queue(runtime, "ref.Add", {Iota({2}), Iota({2})})) == Floats{0, 2});
  }
  test.gpu->Reclaim();
  CHECK(releases.count() == 1);
  test.gpu = nullptr;
  for (const absl::Status& error : test.TakeBackgroundErrors()) {
    Fails(error, {"CUDA_ERROR_ILLEGAL_ADDRESS"});
  }
}

}  // namespace
}  // namespace gangway::test
