// Who is held back when ops are issued faster than they drain, and who never is.
#include <random>
#include <thread>

#include "gate.h"

namespace gangway::test {
namespace {

// A thread that is held is let go at its first check, so a test sees each hold and never hangs.
struct Limited {
  static constexpr int kLimit = 8;

  explicit Limited(std::shared_ptr<WorkQueue> queue = MakeThreadPool(2))
      : runtime(MakeRuntime({"reference"}, {.work_queue = std::move(queue),
                                            .max_pending_ops = kLimit,
                                            .interrupted = [this] { return ++holds > 0; }})) {}
  ~Limited() { gate.Open(); }

  std::atomic<int> holds{0};
  Gate gate;
  std::unique_ptr<Runtime> runtime;
  TensorHandle one = Host({1}, {1});
};

TEST_CASE_METHOD(Limited, "a chain behind a running op is held at the limit") {
  TensorHandle sum = AddOnes(*runtime, gate.Block(*runtime, one), one, kLimit - 1);
  CHECK(holds == 0);
  CHECK(runtime->Execute("tf.AddV2", {one, one})[0].IsReady());
  CHECK(holds == 0);
  sum = AddOnes(*runtime, sum, one, 1);
  CHECK(holds == 1);
  sum = runtime->Convert(sum, "reference");
  CHECK(holds == 2);
  gate.Open();
  CHECK(Read(*runtime, sum) == Floats{kLimit + 1});
}

TEST_CASE("the bytes of pending inputs hold an issuer too, each buffer counted once") {
  constexpr int64_t kFloats = 1 << 16;
  int holds = 0;
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime =
      MakeRuntime({"reference"}, {.work_queue = queue,
                                  .interrupted = [&] { return ++holds > 0; },
                                  .max_pending_bytes = 4 * kFloats * sizeof(float)});
  const DenseHostTensor weight = Iota({kFloats});
  for (int i = 0; i < 10; ++i) (void)runtime->Execute("ref.Sum", {weight});
  for (int i = 0; i < 3; ++i) (void)runtime->Execute("ref.Sum", {Iota({kFloats})});
  CHECK(holds == 0);
  (void)runtime->Execute("ref.Sum", {Iota({kFloats})});
  CHECK(holds == 1);
  queue->Drain();
  (void)runtime->Execute("ref.Sum", {Iota({8 * kFloats})});  // One op is always let through.
  CHECK(holds == 1);
  queue->Drain();
}

TEST_CASE("results are not made much faster than they are read") {
  constexpr int64_t kFloats = 1 << 14;
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime =
      MakeRuntime({}, {.work_queue = queue, .max_pending_bytes = 4 * kFloats * sizeof(float)});
  int unread = 0;
  int most = 0;
  Ok(runtime->AddKernel("my.Make", [&](KernelCall&) -> absl::StatusOr<Values> {
    most = std::max(most, ++unread);
    return Values{Iota({kFloats})};
  }));
  AddStep(*runtime, "my.Read", [&](const TensorHandle&) { return --unread, absl::OkStatus(); });
  TensorHandle chain = Iota({1});
  for (int i = 0; i < 100; ++i)
    chain = runtime->Execute("my.Read", {chain, runtime->Execute("my.Make", {})[0]})[0];
  queue->Drain();
  CHECK(chain.IsReady());
  CHECK(most <= 6);
}

TEST_CASE("an issuer never gets further ahead than the limit") {
  constexpr int kLimit = 16;
  const auto runtime = MakeRuntime({}, {.max_pending_ops = kLimit});
  std::atomic<int> finished = 0;
  AddStep(*runtime, "my.Slow", [&](const TensorHandle& /*x*/) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    ++finished;
    return absl::OkStatus();
  });
  // Ops that were once behind a promise count as soon as it is set.
  Promise<DenseHostTensor> promise;
  TensorHandle x = promise.async();
  int furthest = 0;
  for (int issued = 1; issued <= 300; ++issued) {
    x = runtime->Execute("my.Slow", {x})[0];
    if (issued == 4) promise.Set(Iota({1}));
    furthest = std::max(furthest, issued - finished);
  }
  CHECK(furthest <= kLimit);
  Ok(x.Await());
}

TEST_CASE_METHOD(Limited, "ops behind a promise do not count, whatever joins them to it") {
  const TensorHandle running = gate.Block(*runtime, one);
  Promise<DenseHostTensor> first;
  Promise<DenseHostTensor> second;
  const TensorHandle read = Host({1}, {0});
  TensorHandle sum = runtime->Execute("tf.AddV2", {first.async(), read})[0];
  sum = runtime->Execute("tf.AddV2", {sum, second.async()})[0];
  const Variable variable(DType::kFloat32, Device::Cpu());
  for (int i = 0; i < 2 * kLimit; ++i) {
    (void)runtime->Execute("aten::add_.Tensor", {read, one});  // after a reader that is stalled
    (void)runtime->Assign(variable, AddOnes(*runtime, sum, running, 1));
    sum = runtime->Read(variable);
  }
  second.Set(Host({1}, {0}));
  sum = AddOnes(*runtime, sum, one, 2 * kLimit);
  CHECK(holds == 0);

  first.Set(Host({1}, {0}));
  sum = AddOnes(*runtime, sum, one, 1);
  CHECK(holds == 1);
  gate.Open();
  CHECK(Read(*runtime, sum) == Floats{4 * kLimit + 1});
  CHECK(Read(*runtime, read) == Floats{2 * kLimit});
}

TEST_CASE_METHOD(Limited, "sharing an input with a stalled op does not stop an op from counting") {
  const Promise<DenseHostTensor> promise;
  const TensorHandle stalled = runtime->Execute("tf.AddV2", {promise.async(), one})[0];
  AddOnes(*runtime, gate.Block(*runtime, Iota({1})), one, kLimit);
  CHECK(holds == 1);
  AddOnes(*runtime, stalled, one, 1);
  CHECK(holds == 1);
}

TEST_CASE_METHOD(Limited, "cancelling a stalled op makes those behind it count") {
  const TensorHandle running = gate.Block(*runtime, one);
  const Promise<DenseHostTensor> promise;
  const Results stalled = runtime->Execute("tf.AddV2", {promise.async(), one});
  const TensorHandle sum = AddOnes(*runtime, stalled[0], running, kLimit);
  CHECK(stalled.Cancel());
  AddOnes(*runtime, sum, one, 1);
  CHECK(holds == 1);
}

TEST_CASE_METHOD(Limited, "a worker or a continuation is never held") {
  TensorHandle sum = gate.Block(*runtime, one);
  const auto issue = [&] { sum = AddOnes(*runtime, sum, one, 2 * kLimit); };
  AddStep(*runtime, "my.Issue", [&](const TensorHandle& /*x*/) {
    issue();
    return absl::OkStatus();
  });
  Promise<DenseHostTensor> start;
  const Results issued = runtime->Execute("my.Issue", {start.async()});
  start.Set(Iota({1}));
  Ok(issued.Await());

  Promise<int> promise;
  promise.async().OnReady([&](const absl::StatusOr<int>& /*value*/) { issue(); });
  promise.Set(0);
  MakeThreadPool(1)->Submit(issue);
  CHECK(holds == 0);
  gate.Open();
  CHECK(Read(*runtime, sum) == Floats{6 * kLimit + 1});
}

TEST_CASE("an embedder's thread is never held while it runs an op") {
  const auto queue = std::make_shared<ManualQueue>();
  Limited test(queue);
  AddStep(*test.runtime, "my.Issue", [&](const TensorHandle& /*x*/) {
    for (int i = 0; i < 2 * Limited::kLimit; ++i) (void)test.runtime->Execute("ref.Counter", {});
    return absl::OkStatus();
  });
  const Results results = test.runtime->Execute("my.Issue", {test.one});
  queue->Drain();
  Ok(results.Await());
  CHECK(test.holds == 0);
}

TEST_CASE("a thread that must itself serve the queue is let go") {
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime = MakeRuntime({"reference"}, {.work_queue = queue, .max_pending_ops = 2});
  const TensorHandle one = Host({1}, {1});
  const TensorHandle sum = AddOnes(*runtime, runtime->Execute("ref.Add", {one, one})[0], one, 2000);
  queue->Drain();
  CHECK(Read(*runtime, sum) == Floats{2002});
}

TEST_CASE("random programs of promises, writes and cancellations leave nothing counted") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto queue = std::make_shared<ManualQueue>();
    Limited test(queue);
    Runtime& runtime = *test.runtime;
    std::vector<Promise<DenseHostTensor>> promises(4);
    std::vector<TensorHandle> tensors = {Iota({1}), Iota({1})};
    for (const auto& promise : promises) tensors.emplace_back(promise.async());
    const auto any = [&](auto& items) -> auto& { return items[random() % items.size()]; };
    std::vector<Results> issued;
    for (int step = 0; step < 60; ++step) {
      const char* op = random() % 2 == 0 ? "ref.Add" : "ref.AddInPlace";
      issued.push_back(random() % 4 == 0 ? runtime.Execute("ref.Identity", {any(tensors)})
                                         : runtime.Execute(op, {any(tensors), any(tensors)}));
      tensors.push_back(issued.back()[0]);
      if (random() % 8 == 0) any(issued).Cancel();
      if (random() % 16 == 0) any(promises).Set(Iota({1}));
      if (random() % 2 == 0) queue->Drain();
    }
    promises.clear();
    queue->Drain();
    runtime.Synchronize().IgnoreError();  // of the writes that were behind those promises
    Ok(runtime.Synchronize());

    test.holds = 0;
    for (int i = 0; i <= Limited::kLimit; ++i) (void)runtime.Execute("ref.Counter", {});
    CHECK(test.holds == 1);
  }
}

TEST_CASE("a limit of zero is refused") {
  Fails(Runtime::Create({.max_pending_ops = 0}), {"max_pending_ops", "at least 1"});
}

}  // namespace
}  // namespace gangway::test
