// Order and lifetime between our streams and the one that TensorFlow hides.
#include <catch2/generators/catch_generators.hpp>
#include <optional>
#include <thread>

#include "tests/bridge/tensorflow_device/fixture.h"

namespace gangway::test {
namespace {

TEST_CASE_METHOD(DeviceTest,
                 "a chain on TensorFlow's GPU waits only where it leaves, on a worker") {
  const LegacyTensor step = InTensorFlow(*rt, Lend(Iota({3})));
  rt->ResetReport();
  HoldTensorFlow hold;
  TensorHandle x = step;
  for (int i = 0; i < 49; ++i) x = rt->Execute("tf.AddV2", {x, step})[0];
  // A wait anywhere in the chain would never end.
  CHECK(Ok(x.Await()).Describe() == "float32[3] on " + gpu0.ToString());
  CHECK(rt->report().host_syncs == 0);

  const TensorHandle converted = rt->Convert(x, "dense_gpu");
  CHECK_FALSE(converted.IsReady());
  hold.Release();
  Ok(converted.Await());
  CHECK(rt->report().host_syncs == 1);
  Ok(rt->Execute("tf.Mul", {x, x}).Await());
  CHECK(rt->report().host_syncs == 1);
  CHECK(CountCopies(rt->report()) == 0);
  CHECK(Read(*rt, converted) == Floats{0, 50, 100});
}

TEST_CASE_METHOD(DeviceTest, "a native op waits for TensorFlow's stream, and its issuer does not") {
  const DenseGpuTensor x = Lend(Iota({3}));
  HoldTensorFlow hold;
  const TensorHandle sum = rt->Execute("tf.AddV2", {x, x})[0];
  Ok(sum.Await());
  const TensorHandle square = rt->Execute("tf.Mul", {sum, sum})[0];
  CHECK_FALSE(square.IsReady());
  hold.Release();
  Ok(square.Await());
  CHECK(OpIn(rt->report(), "tf.Mul").host_syncs == 1);
  CHECK(Read(*rt, square) == Floats{0, 4, 16});
}

TEST_CASE_METHOD(DeviceTest, "a TensorFlow op waits for our stream, and its issuer does not") {
  const DenseGpuTensor x = Lend(Iota({3}));
  Hold hold(*rt, gpu0);
  const TensorHandle square = rt->Execute("tf.Mul", {x, x})[0];
  Ok(square.Await());
  const TensorHandle sum = rt->Execute("tf.AddV2", {square, square})[0];
  CHECK_FALSE(sum.IsReady());
  hold.Release();
  Ok(sum.Await());
  CHECK(OpIn(rt->report(), "tf.AddV2").host_syncs == 1);
  CHECK(Read(*rt, sum) == Floats{0, 2, 8});
}

TEST_CASE_METHOD(DeviceTest,
                 "native and TensorFlow ops alternate on the GPU with no copy or race") {
  gw_sim_set_delays(GENERATE(1, 2), 200);
  const TensorHandle step = Lend(Iota({3}));
  TensorHandle x = step;
  constexpr uint64_t kRounds = 99;
  for (uint64_t i = 0; i < kRounds; ++i) {
    x = rt->Execute("tf.AddV2", {rt->Execute("tf.Relu", {x})[0], step})[0];
  }
  Ok(x.Await());
  const Report report = rt->report();
  CHECK(report.native_ops == kRounds);
  CHECK(report.fallback_ops == kRounds);
  CHECK(CountCopies(report) == 0);
  CHECK(ConversionIn(report, "tensorflow_to_gpu").host_syncs == kRounds - 1);
  CHECK(ConversionIn(report, "gpu_to_tensorflow").host_syncs > 0);
  CHECK(Read(*rt, x) == Floats{0, 100, 200});
}

TEST_CASE_METHOD(DeviceTest,
                 "forbidding host waits refuses both crossings, but not ops in between") {
  const auto strict = Connect({.allow_host_syncs = false});
  const Releases releases;
  {
    const DenseGpuTensor ours = Lend(Iota({3}), releases);
    Fails(strict->ExecuteSync("tf.AddV2", {ours, ours}), {"tf.AddV2", "allow_host_syncs"});
    const TensorHandle x = Adopt(*strict, tf.CopyTo(tf.Wrap(Iota({3})).get(), "GPU:0"));
    const HoldTensorFlow hold;
    const TensorHandle sum = strict->Execute("tf.AddV2", {x, x})[0];
    CHECK(Ok(sum.Await()).device() == gpu0);
    Fails(strict->Get<DenseGpuTensor>(sum), {"float32[3]", "allow_host_syncs"});
    Fails(strict->Execute("tf.Relu", {sum}).Await(), {"tf.Relu", "allow_host_syncs"});
  }
  Ok(strict->Synchronize());
  CHECK(strict->report().host_syncs == 0);
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(DeviceTest,
                 "our memory is reused only after TensorFlow's stream is done with it") {
  const bool foreign = GENERATE(true, false);
  const bool on_another_thread = GENERATE(false, true);
  CAPTURE(foreign, on_another_thread);
  const Releases releases;
  const DenseGpuTensor other = Lend(Host({3}, {7, 7, 7}));
  std::optional<TensorHandle> x =
      foreign ? Lend(Iota({3}), releases) : Upload(*rt, Iota({3}), gpu0);
  const void* const address = Ok(x->Await<DenseGpuTensor>()).data();

  HoldTensorFlow hold;
  const Values sum = Ok(rt->ExecuteSync("tf.AddV2", {*x, *x}));
  on_another_thread ? std::thread([&] { x.reset(); }).join() : x.reset();
  for (int i = 0; i < 20; ++i) {
    CHECK(Ok(rt->Execute("tf.Relu", {other})[0].Await<DenseGpuTensor>()).data() != address);
    Ok(Ok(rt->stream(gpu0))->Synchronize());
  }
  CHECK(releases.count() == 0);
  hold.Release();
  Ok(rt->Synchronize());
  CHECK(releases.count() == (foreign ? 1 : 0));
  CHECK(ConversionIn(rt->report(), "tensorflow_release").host_syncs == 1);
  CHECK(Read(*rt, *sum[0].As<TensorHandle>()) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(DeviceTest,
                 "our memory outlasts the embedder's own TensorFlow work, and the runtime") {
  const Releases releases;
  TfHandle x = Retain(InTensorFlow(*rt, Lend(Iota({3}), releases)));
  if (GENERATE(false, true)) rt.reset();
  HoldTensorFlow hold;
  const TfHandle sum = tf.Run("AddV2", {x.get(), x.get()}, "GPU:0");
  // Without a runtime to wait for it, the thread that lets go last may have to.
  std::thread dropper([&] { x.reset(); });
  CHECK(releases.count() == 0);
  hold.Release();
  dropper.join();
  CHECK(Ok(Seen(sum.get()).ToVector<float>()) == Floats{0, 2, 4});
  if (rt) Ok(rt->Synchronize());
  gpu->Reclaim();
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(DeviceTest,
                 "TensorFlow's memory goes back only after our stream is done with it") {
  const Releases releases;
  std::optional x = Adopt(*rt, tf.Wrap(Lend(Iota({3})), releases.Owner(), "GPU:0"));
  std::optional sum = rt->Execute("tf.AddV2", {*x, *x})[0];
  Hold hold(*rt, gpu0);
  const TensorHandle product = rt->Execute("tf.Mul", {*x, *sum})[0];
  Ok(product.Await());
  x.reset();
  sum.reset();
  CHECK(releases.count() == 0);
  hold.Release();
  Ok(rt->Synchronize());
  CHECK(releases.count() == 1);
  CHECK(Read(*rt, product) == Floats{0, 2, 8});
}

TEST_CASE_METHOD(DeviceTest,
                 "a destroyed runtime has nothing left to give the embedder's context") {
  const Releases releases;
  {
    const TensorHandle x = Adopt(*rt, tf.Wrap(Lend(Iota({3})), releases.Owner(), "GPU:0"));
    gw_sim_set_delays(1, 2000);
    for (int i = 0; i < 10; ++i) Ok(rt->ExecuteSync("tf.Relu", {x}));
  }
  rt.reset();
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(DeviceTest,
                 "a GPU write spares what TensorFlow holds, or has let go but not read") {
  const bool still_held = GENERATE(true, false);
  CAPTURE(still_held);
  const DenseGpuTensor ten = Lend(Host({3}, {10, 10, 10}));
  const TensorHandle x = Upload(*rt, Iota({3}), gpu0);
  HoldTensorFlow hold;
  const TensorHandle sum = rt->Execute("tf.AddV2", {x, x})[0];
  Ok(sum.Await());
  const TensorHandle held = still_held ? rt->Execute("tf.Identity", {x})[0] : TensorHandle();
  const Results write = rt->Execute("aten::add_.Tensor", {x, ten});
  if (still_held) Ok(write.Await());
  hold.Release();
  CHECK(Read(*rt, x) == Floats{10, 11, 12});
  CHECK(Read(*rt, sum) == Floats{0, 2, 4});
  if (still_held) CHECK(Read(*rt, held) == Floats{0, 1, 2});
  Fails(rt->ExecuteSync("aten::add_.Tensor", {sum, ten}), {"read-only"});
}

TEST_CASE_METHOD(DeviceTest, "a GPU owner is released once when TensorFlow's kernel fails") {
  const Releases releases;
  Fails(rt->Execute("tf.AddV2", {Lend(Iota({3}), releases), Lend(Iota({2}), releases)}).Await(),
        {"tf.AddV2", "equal shapes"});
  Ok(rt->Synchronize());
  CHECK(releases.count() == 2);
}

}  // namespace
}  // namespace gangway::test
