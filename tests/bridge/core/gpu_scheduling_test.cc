// Traces and forks of a runtime that has a GPU.
#include "child.h"
#include "tests/support/gpu.h"
#include "traces.h"

namespace gangway::test {
namespace {

TEST_CASE_METHOD(SimulatorTest, "a stream's track marks when work was queued, with no durations") {
  const TraceFile trace;
  const auto runtime = NewRuntime({}, {.trace_path = trace.path});
  const TensorHandle x = Upload(*runtime, Iota({4}));
  const Ref<Stream> other = Ok(gpu->CreateStream(kGpu0));
  const TensorHandle sum = runtime->Execute("tf.AddV2", {x, x})[0];
  const TensorHandle square = runtime->Execute("tf.Mul", {sum, sum}, {}, {.stream = other})[0];
  CHECK(Read(*runtime, square) == Floats{0, 4, 16, 36});
  Ok(runtime->Synchronize());

  const TraceEvent queued = trace.Find("queued", "tf.AddV2");
  const TraceEvent op = trace.Find("op", "tf.AddV2");
  CHECK(queued.track.starts_with("gpu:0 stream"));
  CHECK(queued.track != trace.Find("queued", "tf.Mul").track);
  CHECK((op.start <= queued.start && queued.start == queued.end && queued.end <= op.end));
  CHECK(op.args.at("device") == "gpu:0");
  CHECK(trace.Events("copy").size() == 2);
  CHECK(trace.Find("wait", "Synchronize").Contains(trace.Find("wait", "wait for a stream")));
}

TEST_CASE_METHOD(SimulatorTest, "a forked child is refused the GPU, and can drop what is on it") {
  auto runtime = NewRuntime({"reference"});
  TensorHandle x = Upload(*runtime, Iota({4}));
  Ok(runtime->ExecuteSync("ref.Add", {x, x}));
  Ok(runtime->Synchronize());
  const Hold hold(*runtime, kGpu0);
  Values sum = Ok(runtime->ExecuteSync("tf.AddV2", {x, x}));
  // The plugin's own stream now waits for the held one, so its clean-up could never end.
  Values legacy = Ok(runtime->ExecuteSync("ref.Add", {sum[0], x}));
  InChild([&] {
    RequireForked(Gpu::Open({.driver = "simulated"}).status());
    RequireForked(gpu->CreateStream(kGpu1).status());
    RequireForked(gpu->DeviceName(kGpu1).status());
    Require(runtime->ResumeAfterFork().ok());
    RequireForked(runtime->ExecuteSync("tf.AddV2", {x, x}).status());
    RequireForked(runtime->ExecuteSync("ref.Add", {x, x}).status());
    RequireForked(runtime->Get<DenseHostTensor>(*sum[0].As<TensorHandle>()).status());
    Require(runtime->ExecuteSync("ref.Sum", {Iota({2})}).ok());
    x = {};
    sum.clear();
    legacy.clear();
    Require(runtime->Synchronize().ok());
    runtime.reset();
    gpu = nullptr;
  });
}

}  // namespace
}  // namespace gangway::test
