// Waits, cancellations and destruction at awkward moments. Each ends, with a result or an error.
#include <future>
#include <latch>
#include <thread>

#include "gate.h"

namespace gangway::test {
namespace {

// The test's thread is the only one that serves the queue, as in an embedder's pool of one.
struct OneThread {
  std::shared_ptr<ManualQueue> queue = std::make_shared<ManualQueue>();
  std::unique_ptr<Runtime> runtime = MakeRuntime({"reference"}, {.work_queue = queue});
  TensorHandle one = Host({1}, {1});

  // Runs `body` as the kernel of a queued op.
  absl::Status InKernel(std::function<absl::Status(const TensorHandle&)> body) const {
    AddStep(*runtime, "my.Step", std::move(body), {.replace = true});
    const Results results = runtime->Execute("my.Step", {Iota({2})});
    queue->Drain();
    return results.Await().status();
  }
};

TEST_CASE_METHOD(OneThread, "a kernel runs the queued ops that it waits for") {
  TensorHandle sum;
  TensorHandle unrelated;
  Ok(InKernel([&](const TensorHandle& /*x*/) {
    unrelated = runtime->Execute("ref.Sum", {one})[0];
    sum = AddOnes(*runtime, runtime->Execute("ref.Add", {one, one})[0], one, 500);
    GW_RETURN_IF_ERROR(sum.Await().status());
    return unrelated.IsReady() ? absl::InternalError("it ran too much") : absl::OkStatus();
  }));
  CHECK(Read(*runtime, sum) == Floats{502});
}

TEST_CASE_METHOD(OneThread, "a continuation on the queue's only thread can synchronize") {
  const TensorHandle sum = AddOnes(*runtime, runtime->Execute("ref.Add", {one, one})[0], one, 50);
  std::optional<absl::Status> status;
  bool ready = false;
  runtime->Execute("ref.Counter", {}).values().OnReady([&](const absl::StatusOr<Values>&) {
    status = runtime->Synchronize();
    ready = sum.IsReady();
  });
  queue->Drain();
  Ok(status.value());
  CHECK(ready);
}

TEST_CASE("more kernels can wait at once than a pool has stand-ins") {
  const auto runtime = MakeRuntime({"reference"}, {.work_queue = MakeThreadPool(1)});
  AddStep(*runtime, "my.Nest", [&](const TensorHandle& /*x*/) {
    return runtime->Execute("ref.Counter", {}).Await().status();
  });
  Promise<DenseHostTensor> promise;
  const TensorHandle x = promise.async();
  std::vector<Results> results;
  results.reserve(100);
  for (int i = 0; i < 100; ++i) results.push_back(runtime->Execute("my.Nest", {x}));
  promise.Set(Iota({1}));
  for (const Results& each : results) Ok(each.Await());
}

TEST_CASE_METHOD(OneThread, "Synchronize inside a kernel fails") {
  Fails(InKernel([&](const TensorHandle& /*x*/) { return runtime->Synchronize(); }),
        {"my.Step", "Synchronize", "would never end"});
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(OneThread, "a kernel that waits for what depends on its own op fails") {
  std::optional<Results> own;
  TensorHandle later;
  const std::function<absl::Status()> waits[] = {
      [&] { return own->Await().status(); },
      [&] { return (*own)[0].Await().status(); },
      [&] { return later.Read().Await().status(); },
      [&] { return runtime->Get(later, "dense_host").status(); },
      [&] { return runtime->ExecuteSync("ref.AddInPlace", {one, later}).status(); },
      [&] { return MakeRuntime({"reference"})->Execute("ref.Sum", {later}).Await().status(); },
  };
  for (const auto& wait : waits) {
    absl::Status status;
    const auto body = [&](const TensorHandle& /*x*/) {
      status = wait();
      return absl::OkStatus();
    };
    AddStep(*runtime, "my.Step", body, {.replace = true});
    own = runtime->Execute("my.Step", {Host({1}, {0})});
    later = AddOnes(*runtime, (*own)[0], one, 3);
    queue->Drain();
    Fails(status, {"would never end"});
    CHECK(Read(*runtime, later) == Floats{3});
  }
}

TEST_CASE("of two kernels that wait for each other, one fails") {
  const auto runtime = MakeRuntime({}, {.work_queue = MakeThreadPool(2)});
  std::latch issued(3);
  std::array<TensorHandle, 2> results;
  for (const int i : {0, 1}) {
    const std::string op = absl::StrCat("my.Wait", i);
    AddStep(*runtime, op, [&, i](const TensorHandle& /*x*/) {
      issued.arrive_and_wait();
      return results[1 - i].Await().status();
    });
    results[i] = runtime->Execute(op, {Iota({1})})[0];
  }
  issued.count_down();
  for (const TensorHandle& result : results) Fails(result.Await(), {"my.Wait", "would never end"});
}

TEST_CASE_METHOD(OneThread, "a kernel's synchronous calls come before later ops on its arguments") {
  TensorHandle seen;
  const auto double_it = [&](const TensorHandle& x) -> absl::Status {
    GW_RETURN_IF_ERROR(x.Await().status());
    GW_RETURN_IF_ERROR(runtime->ExecuteSync("ref.AddInPlace", {x, x}).status());
    GW_ASSIGN_OR_RETURN(seen, runtime->Get(x, "dense_host", {.copy = CopyPolicy::kAlways}));
    return absl::OkStatus();
  };
  AddStep(*runtime, "my.Double", double_it, {.writes = {0}});
  const TensorHandle x = Host({1}, {3});
  const Results doubled = runtime->Execute("my.Double", {x});
  (void)runtime->Execute("ref.AddInPlace", {x, one});
  queue->Drain();
  Ok(doubled.Await());
  CHECK(Read(*runtime, seen) == Floats{6});
  CHECK(Read(*runtime, x) == Floats{7});
}

TEST_CASE_METHOD(OneThread, "a kernel never reads past a write that it has issued") {
  Fails(InKernel([&](const TensorHandle& x) {
          (void)runtime->Execute("ref.AddInPlace", {x, x});
          return x.Await().status();
        }),
        {"would never end"});
}

TEST_CASE("a kernel may destroy its runtime, which goes when the op ends") {
  auto runtime = MakeRuntime({"reference"});
  std::promise<void> kernel_dropped;
  std::future<void> dropped = kernel_dropped.get_future();
  AddStep(*runtime, "my.Destroy",
          [&runtime, held = std::make_shared<std::promise<void>>(std::move(kernel_dropped))](
              const TensorHandle& /*x*/) {
            runtime.reset();
            return absl::OkStatus();
          });
  Promise<DenseHostTensor> promise;
  const TensorHandle own = runtime->Execute("my.Destroy", {promise.async()})[0];
  const TensorHandle later = runtime->Execute("ref.Sum", {own})[0];
  promise.Set(Iota({2}));
  CHECK(Ok(Ok(own.Await<DenseHostTensor>()).ToVector<float>()) == Floats{0, 1});
  Fails(later.Await(), {"ref.Sum", "runtime was destroyed"});
  dropped.wait();
}

TEST_CASE_METHOD(OneThread, "the owner of an op's argument may hold the runtime's last reference") {
  Runtime& raw = *runtime;
  const std::weak_ptr<void> alive = [&] {
    const std::shared_ptr<void> owner = std::shared_ptr<Runtime>(std::move(runtime));
    alignas(64) static float memory = 1;
    const auto tensor = DenseHostTensor::Create(Ok(Buffer::Adopt(&memory, sizeof(memory), owner)),
                                                DType::kFloat32, Ok(Layout::Compact({1})));
    one = raw.Execute("ref.Sum", {tensor})[0];
    return owner;
  }();
  queue->Drain();
  CHECK(alive.expired());
  CHECK(Read(*MakeRuntime({"reference"}), one) == Floats{1});
}

TEST_CASE("destroying a runtime waits for a running op, and cancels what that op issues") {
  auto runtime = MakeRuntime({"reference"});
  const Promise<DenseHostTensor> never;
  const TensorHandle stalled = runtime->Execute("ref.Sum", {never.async()})[0];
  std::latch running(1);
  std::array<absl::Status, 2> late;
  AddStep(*runtime, "my.Late", [&, &raw = *runtime](const TensorHandle& /*x*/) {
    running.count_down();
    stalled.Await().IgnoreError();  // until the destructor cancels it
    late = {raw.Execute("ref.Counter", {}).Await().status(),
            raw.ExecuteSync("ref.Sum", {never.async()}).status()};
    return absl::OkStatus();
  });
  const TensorHandle result = runtime->Execute("my.Late", {Iota({2})})[0];
  running.wait();
  runtime.reset();
  CHECK(result.IsReady());
  Ok(result.Await());
  for (const absl::Status& status : late) Fails(status, {"runtime was destroyed"});
}

TEST_CASE("a long pending chain is cancelled with its runtime, and its promise may be set later") {
  auto runtime = MakeRuntime({});
  Promise<DenseHostTensor> promise;
  const TensorHandle start = promise.async();
  const TensorHandle sum = AddOnes(*runtime, start, Host({1}, {1}), 5000);
  runtime.reset();
  Fails(sum.Await(), {"runtime was destroyed"});
  promise.Set(Iota({1}));
  Ok(start.Await());
}

TEST_CASE("cancelling in the middle of a running chain fails exactly what follows") {
  const auto runtime = MakeRuntime({});
  const TensorHandle one = Host({1}, {1});
  for (int round = 0; round < 20; ++round) {
    Promise<DenseHostTensor> promise;
    const TensorHandle before = AddOnes(*runtime, promise.async(), one, round);
    const Results middle = runtime->Execute("tf.AddV2", {before, one});
    const TensorHandle after = AddOnes(*runtime, middle[0], one, 20);
    promise.Set(Host({1}, {0}));
    if (middle.Cancel()) {
      Fails(after.Await(), {"tf.AddV2", "was cancelled"});
    } else {
      CHECK(Read(*runtime, after) == Floats{static_cast<float>(round + 21)});
    }
    CHECK(Read(*runtime, before) == Floats{static_cast<float>(round)});
  }
}

}  // namespace
}  // namespace gangway::test
