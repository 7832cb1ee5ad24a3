// What a forked child can do with its parent's runtime and tensors.
#include "child.h"
#include "gate.h"

namespace gangway::test {
namespace {

// ThreadSanitizer ends a child that starts a thread, if the parent had any.
#if defined(__SANITIZE_THREAD__)
constexpr bool kChildMayStartThreads = false;
#else
constexpr bool kChildMayStartThreads = true;
#endif

bool SumsToOne(Runtime& runtime, const TensorHandle& x) {
  const absl::StatusOr<Values> sum = kChildMayStartThreads ? runtime.Execute("ref.Sum", {x}).Await()
                                                           : runtime.ExecuteSync("ref.Sum", {x});
  if (!sum.ok()) return false;
  const auto dense = runtime.Get<DenseHostTensor>(*sum->front().As<TensorHandle>());
  return dense.ok() && *dense->ToVector<float>() == Floats{1};
}

TEST_CASE("a forked child's every call on its parent's runtime fails, and it can destroy it") {
  auto runtime = MakeRuntime({"reference"});
  const TensorHandle x = Iota({2});
  const TensorHandle legacy = runtime->Execute("ref.Add", {x, x})[0];
  Ok(runtime->Synchronize());
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(Iota({2})));
  InChild([&] {
    const Variable variable(DType::kFloat32, Device::Cpu());
    RequireForked(runtime->Execute("tf.AddV2", {x, x}).Await().status());
    RequireForked(runtime->ExecuteSync("ref.Add", {x, x}).status());
    RequireForked(runtime->Convert(x, "reference").Await().status());
    RequireForked(runtime->Get(x, "reference").status());
    RequireForked(runtime->Get<DenseHostTensor>(legacy).status());
    RequireForked(runtime->ToDLPack(x).status());
    RequireForked(runtime->FromDLPack(exported).status());
    RequireForked(runtime->Adopt("reference", &runtime).status());
    RequireForked(runtime->Assign(variable, x).Await().status());
    RequireForked(runtime->Read(variable).Await().status());
    RequireForked(runtime->LoadPlugin("reference"));
    RequireForked(runtime->AddKernel("my.Op", [](KernelCall&) { return Values(); }));
    RequireForked(runtime->FindDevice("cpu").status());
    RequireForked(runtime->stream(Device::Gpu(0)).status());
    RequireForked(runtime->Synchronize());
    Require(runtime->report().ops.empty());
    runtime.reset();
    Require(SumsToOne(*MakeRuntime({"reference"}), x));
  });
  exported->deleter(exported);
  CHECK(SumsToOne(*runtime, x));
}

TEST_CASE("a runtime that was idle can be resumed in the child, with new threads") {
  auto runtime = MakeRuntime({"reference"});
  const TensorHandle x = runtime->Execute("ref.Identity", {Iota({2})})[0];
  Ok(runtime->Synchronize());
  Ok(runtime->ResumeAfterFork());
  InChild([&] {
    Require(runtime->ResumeAfterFork().ok());
    Require(SumsToOne(*runtime, x));
    Require(runtime->Synchronize().ok());
    runtime.reset();
  });
}

TEST_CASE("what was pending at a fork is an error in the child, and finishes in the parent") {
  auto runtime = MakeRuntime({});
  Gate gate;
  const TensorHandle one = Host({1}, {1});
  std::optional<Promise<DenseHostTensor>> promise(std::in_place);
  const TensorHandle running = gate.Block(*runtime, one);
  std::optional<Results> sum = runtime->Execute("tf.AddV2", {running, promise->async()});
  InChild([&] {
    RequireForked(runtime->ResumeAfterFork());
    RequireForked(running.Await().status());
    RequireForked(one.Await().status());
    RequireForked(sum->Await().status());
    RequireForked((*sum)[0].Await().status());
    RequireForked(sum->values().Then([](const Values&) { return 0; }).Await().status());
    Require(!sum->Cancel());
    auto fresh = MakeRuntime({});
    RequireForked(fresh->Execute("tf.Relu", {running}).Await().status());
    RequireForked(fresh->Get(running, "dense_host").status());
    promise.reset();
    sum.reset();
    runtime.reset();
    fresh.reset();
  });
  gate.Open();
  promise->Set(Host({1}, {2}));
  CHECK(Read(*runtime, (*sum)[0]) == Floats{3});
}

// A sanitizer's own allocator may be locked in the child of a process whose threads are busy.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
TEST_CASE("a child that is forked while workers are busy never finds a lock held") {
  auto runtime = MakeRuntime({"reference"});
  const TensorHandle idle = runtime->Execute("ref.Identity", {Iota({2})})[0];
  const TensorHandle one = Host({1}, {1});
  Ok(idle.Await());
  for (int round = 0; round < 10; ++round) {
    Promise<DenseHostTensor> promise;
    const TensorHandle sum = AddOnes(*runtime, promise.async(), one, 300);
    promise.Set(Iota({1}));
    InChild([&] {
      if (const absl::Status status = sum.Await().status(); !status.ok()) RequireForked(status);
      runtime.reset();
      Require(SumsToOne(*MakeRuntime({"reference"}), idle));
    });
    CHECK(Read(*runtime, sum) == Floats{300});
  }
}
#endif

}  // namespace
}  // namespace gangway::test
