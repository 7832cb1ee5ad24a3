// Issuing ops: where they run, in what order, and where their errors go.
#include <future>
#include <latch>
#include <thread>

#include "gangway/views.h"
#include "host_runtime/internal/base/status.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

struct Manual {
  std::shared_ptr<ManualQueue> queue = std::make_shared<ManualQueue>();
  std::unique_ptr<Runtime> runtime = MakeRuntime({"reference"}, {.work_queue = queue});
};

std::string Here(Where where = Where::current()) {
  return absl::StrCat("dispatch_test.cc:", where.line());
}

TEST_CASE_METHOD(Manual, "Execute does not wait for a pending input") {
  Promise<DenseHostTensor> promise;
  const TensorHandle x = promise.async();
  const TensorHandle y = runtime->Execute("ref.Add", {x, x})[0];
  const TensorHandle z = runtime->Execute("tf.Mul", {y, y})[0];
  CHECK(queue->size() == 0);
  promise.Set(Iota({3}));
  CHECK_FALSE(z.IsReady());
  queue->Drain();
  CHECK(Read(*runtime, z) == Floats{0, 4, 16});
}

TEST_CASE_METHOD(Manual, "a small builtin op runs at once, and a large one on the queue") {
  const TensorHandle small = Iota({16});
  const TensorHandle large = Iota({1 << 16});
  CHECK(runtime->Execute("tf.AddV2", {small, small})[0].IsReady());
  const TensorHandle sum = runtime->Execute("tf.AddV2", {large, large})[0];
  CHECK_FALSE(sum.IsReady());
  queue->Drain();
  CHECK(Read(*runtime, sum).back() == 2 * 65535);
}

TEST_CASE_METHOD(Manual, "ExecuteSync never uses the queue") {
  const TensorHandle x = Iota({1 << 16});
  Ok(runtime->ExecuteSync("ref.AddInPlace", {x, x}));
  const auto count = [&] { return *Ok(runtime->ExecuteSync("ref.Counter", {}))[0].As<int64_t>(); };
  const int64_t first = count();
  CHECK(count() == first + 1);
  CHECK(Read(*runtime, x)[3] == 6);
  CHECK(queue->size() == 0);
}

TEST_CASE_METHOD(Manual, "an error names its op and place, and reaches only dependants") {
  const TensorHandle x = Iota({2});
  const auto [bad, place] = std::pair(runtime->Execute("ref.Add", {x, Iota({3})})[0], Here());
  const TensorHandle dependant = runtime->Execute("tf.Relu", {bad})[0];
  const TensorHandle other = runtime->Execute("ref.Add", {x, x})[0];
  queue->Drain();
  Fails(dependant.Await(), {"ref.Add(float32[2] on cpu:0, float32[3] on cpu:0)", place});
  CHECK(Read(*runtime, other) == Floats{0, 2});
}

TEST_CASE_METHOD(Manual,
                 "a cancelled write fails the readers that were issued behind it, and no others") {
  const TensorHandle x = Iota({2});
  const TensorHandle before = runtime->Execute("ref.Add", {x, x})[0];
  const Results write = runtime->Execute("ref.AddInPlace", {x, x});
  const TensorHandle after = runtime->Execute("ref.Add", {x, x})[0];
  CHECK(write.Cancel());
  queue->Drain();
  CHECK(Read(*runtime, before) == Floats{0, 2});
  Fails(after.Await(), {"ref.AddInPlace", "cancelled"});
  CHECK(Read(*runtime, x) == Floats{0, 1});
  CHECK_FALSE(write.Cancel());
}

TEST_CASE_METHOD(Manual, "a refused write leaves its tensor as it was") {
  const Releases releases;
  const TensorHandle x = releases.Lend(Iota({2}), 0, {.read_only = true});
  Fails(runtime->ExecuteSync("ref.AddInPlace", {x, x}), {"read-only"});
  Fails(runtime->ExecuteSync("aten::relu_", {x}), {"read-only"});
  CHECK(Read(*runtime, x) == Floats{0, 1});
}

TEST_CASE_METHOD(Manual,
                 "a write through a pending view keeps its place among the base's readers") {
  const TensorHandle x = Iota({2, 2});
  const TensorHandle before = runtime->Execute("ref.Affine", {x, 1.0, 0.0})[0];
  const TensorHandle view = runtime->Execute("ref.Identity", {x})[0];
  const Results write = runtime->Execute("aten::mul_.Tensor", {view, view});
  const TensorHandle after = runtime->Execute("tf.Relu", {x})[0];
  queue->Drain();
  CHECK(Read(*runtime, before) == Floats{0, 1, 2, 3});
  CHECK(Read(*runtime, after) == Floats{0, 1, 4, 9});
}

TEST_CASE_METHOD(Manual, "stateful ops run in issue order") {
  std::vector<Results> counts;
  counts.reserve(5);
  for (int i = 0; i < 5; ++i) counts.push_back(runtime->Execute("ref.Counter", {}));
  queue->Drain();
  const int64_t first = *Ok(counts[0].Await())[0].As<int64_t>();
  for (int i = 0; i < 5; ++i) CHECK(*Ok(counts[i].Await())[0].As<int64_t>() == first + i);
}

TEST_CASE_METHOD(Manual, "results count through lists, and one that is missing is an error") {
  const Results parts = runtime->Execute("ref.Split", {Iota({4}), 2});
  const TensorHandle second = parts[1];
  const TensorHandle third = parts[2];
  queue->Drain();
  CHECK(Read(*runtime, second) == Floats{2, 3});
  CHECK(Ok(parts.Await())[0].As<Value::List>()->size() == 2);
  Fails(third.Await(), {"no result 2"});
  Fails(parts[2].Await(), {"no result 2"});
}

TEST_CASE_METHOD(Manual,
                 "destroying a runtime cancels what has not started, and tensors outlive it") {
  const TensorHandle done =
      *Ok(runtime->ExecuteSync("ref.Add", {Iota({2}), Iota({2})}))[0].As<TensorHandle>();
  const TensorHandle pending = runtime->Execute("ref.Sum", {done})[0];
  runtime.reset();
  queue->Drain();
  Fails(pending.Await(), {"ref.Sum", "runtime was destroyed"});
  const auto other = MakeRuntime({"reference"});
  CHECK(Read(*other, other->Execute("ref.Add", {done, done})[0]) == Floats{0, 4});
}

TEST_CASE("work that the queue drops fails its op") {
  struct Dropping : WorkQueue {
    void Submit(Work /*work*/) override {}
  };
  const auto runtime = MakeRuntime({"reference"}, {.work_queue = std::make_shared<Dropping>()});
  Fails(runtime->Execute("ref.Counter", {}).Await(), {"ref.Counter", "dropped"});
}

TEST_CASE("a long chain of pending ops neither overflows the stack nor loses an error") {
  const auto runtime = MakeRuntime({});
  for (const bool fail : {false, true}) {
    Promise<DenseHostTensor> promise;
    const TensorHandle one = Host({1}, {1});
    TensorHandle sum = promise.async();
    for (int i = 0; i < 20'000; ++i) sum = runtime->Execute("tf.AddV2", {sum, one})[0];
    if (fail) {
      promise.Set(absl::DataLossError("lost"));
      CHECK(sum.Await().status() == absl::DataLossError("lost"));
    } else {
      promise.Set(Host({1}, {0}));
      CHECK(Read(*runtime, sum) == Floats{20'000});
    }
  }
}

TEST_CASE("independent ops overlap") {
  std::latch both(2);
  const auto runtime = MakeRuntime({}, {.work_queue = MakeThreadPool(2)});
  Ok(runtime->AddKernel("my.Meet", [&](KernelCall& call) -> absl::StatusOr<Values> {
    both.arrive_and_wait();
    return Values{call.args()[0]};
  }));
  const TensorHandle x = Iota({2});
  const TensorHandle a = runtime->Execute("my.Meet", {x})[0];
  const TensorHandle b = runtime->Execute("my.Meet", {x})[0];
  CHECK(Read(*runtime, a) == Read(*runtime, b));
}

TEST_CASE("a continuation may wait for its runtime, or destroy it") {
  auto runtime = MakeRuntime({"reference"});
  Promise<DenseHostTensor> promise;
  const Results results = runtime->Execute("ref.Sum", {promise.async()});
  std::promise<absl::Status> ended;
  results.values().OnReady([&](const absl::StatusOr<Values>& /*values*/) {
    const absl::Status status = runtime->Synchronize();
    runtime.reset();
    ended.set_value(status);
  });
  promise.Set(Iota({2}));
  Ok(ended.get_future().get());
}

TEST_CASE("threads share one runtime and one weight") {
  const auto runtime = MakeRuntime({"reference"});
  const TensorHandle weight = Host({1}, {1});
  std::vector<TensorHandle> sums;
  sums.reserve(4);
  for (int i = 0; i < 4; ++i) sums.emplace_back(Host({1}, {0}));
  {
    std::vector<std::jthread> threads;
    threads.reserve(sums.size());
    for (TensorHandle& sum : sums) {
      threads.emplace_back([&] {
        for (int i = 0; i < 300; ++i) {
          sum = runtime->Execute(i % 2 == 0 ? "ref.Add" : "tf.AddV2", {sum, weight})[0];
          if (i % 3 == 0) (void)runtime->Execute("ref.AddInPlace", {sum, weight});
        }
      });
    }
  }
  for (const TensorHandle& sum : sums) CHECK(Read(*runtime, sum) == Floats{400});
}

TEST_CASE("a kernel replaces a fallback, may decline, and cannot take the process down") {
  const auto runtime = MakeRuntime({"reference"});
  const Kernel kernel = [](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const AnyTensor x, call.Peek(call.args()[0]));
    if (x.shape()[0] == 2) return Decline();
    if (x.shape()[0] == 3) throw std::runtime_error("three");
    return Values{DenseHostTensor::FromValues<float>({}, {-1})};
  };
  Ok(runtime->AddKernel("ref.Sum", kernel));
  Fails(runtime->AddKernel("ref.Sum", kernel), {"already", "replace"});
  Ok(runtime->AddKernel("ref.Sum", kernel, {.replace = true}));
  CHECK(Read(*runtime, runtime->Execute("ref.Sum", {Iota({1})})[0]) == Floats{-1});
  CHECK(Read(*runtime, runtime->Execute("ref.Sum", {Iota({2})})[0]) == Floats{1});
  Fails(runtime->Execute("ref.Sum", {Iota({3})}).Await(), {"ref.Sum", "three"});
  Fails(runtime->Execute("ref.Sum", {3}).Await(), {"ref.Sum", "not one"});

  const Report::Op op = runtime->report().ops.at(0);
  CHECK(std::tuple(op.name, op.calls, op.fallback_calls, op.declined_calls) ==
        std::tuple("ref.Sum", 4, 1, 1));
}

TEST_CASE("a kernel's own kUnimplemented fails the op, which is not run again by fallback") {
  const auto runtime = MakeRuntime({"reference"});
  Ok(runtime->AddKernel("ref.AddInPlace", [](KernelCall& call) -> absl::StatusOr<Values> {
    GW_RETURN_IF_ERROR(call.Dense(call.args()[0]).status());
    return absl::UnimplementedError("the second half");
  }));
  const TensorHandle x = Iota({2});
  Fails(runtime->Execute("ref.AddInPlace", {x, Iota({2})}).Await(), {"the second half"});
  CHECK(Read(*runtime, x) == Floats{0, 1});
  CHECK(runtime->report().fallback_ops == 0);
}

TEST_CASE("a kernel is not given a call that lacks an argument which it writes") {
  const auto runtime = MakeRuntime({"reference"});
  const auto wrong = [](KernelCall&) -> absl::StatusOr<Values> { return Values{Iota({3})}; };
  Ok(runtime->AddKernel("my.Fill", wrong, {.writes = {1}}));
  Ok(runtime->AddKernel("ref.Sum", wrong, {.writes = {1}}));
  Fails(runtime->Execute("my.Fill", {Iota({2})}).Await(), {"writes names argument 1", "has 1"});
  CHECK(Read(*runtime, runtime->Execute("ref.Sum", {Iota({2})})[0]) == Floats{1});
}

TEST_CASE("a null pointer as an argument is none") {
  const char* text = nullptr;
  CHECK(Value(nullptr).As<Value::None>() != nullptr);
  CHECK(Value(text).As<Value::None>() != nullptr);
  CHECK(Value(0).As<int64_t>() != nullptr);
}

TEST_CASE("a kernel that writes gets the caller's own memory") {
  const auto runtime = MakeRuntime({});
  const auto zero_first = [](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const DenseTensor x, call.Dense(call.args()[0]));
    GW_ASSIGN_OR_RETURN(void* data, x.MutableData());
    *static_cast<float*>(data) = 0;
    return Values{DenseHostTensor::From(x)};
  };
  Ok(runtime->AddKernel("my.ZeroFirst", zero_first, {.writes = {0}}));
  const TensorHandle x = Host({2}, {5, 6});
  const TensorHandle result = runtime->Execute("my.ZeroFirst", {x})[0];
  CHECK(Read(*runtime, x) == Floats{0, 6});
  CHECK(Fetch(*runtime, result).data() == Fetch(*runtime, x).data());
}

TEST_CASE("builtin kernels decline what they do not cover") {
  const auto runtime = MakeRuntime({});
  const DenseHostTensor x = Iota({2, 2});
  const std::vector<std::vector<Value>> calls = {{x, Iota({2})},
                                                 {x, Ok(Permute(x, {1, 0}))},
                                                 {x, 2.0},
                                                 {x},
                                                 {Host<double>({1}, {1}), Host<double>({1}, {1})}};
  for (const std::vector<Value>& args : calls) {
    Fails(runtime->ExecuteSync("aten::add.Tensor", args), {"declined", "LoadPlugin"});
  }
  Fails(runtime->ExecuteSync("aten::add.Tensor", {x, x}, {{"alpha", 2}}), {"declined"});
  const DenseHostTensor row = Iota({4});
  Fails(
      runtime->ExecuteSync("aten::add_.Tensor", {Ok(Slice(row, 0, 1, 3)), Ok(Slice(row, 0, 0, 3))}),
      {"declined"});
  CHECK(Read(*runtime, row) == Floats{0, 1, 2, 3});
  Fails(MakeRuntime({}, {.builtin_kernels = false})->ExecuteSync("tf.Relu", {x}),
        {"no plugin owns"});
}

TEST_CASE("the policy allows, forbids or lists fallbacks") {
  const TensorHandle x = Iota({2});
  const auto none = MakeRuntime({"reference"},
                                {.policy = {.fallback_ops = std::set<std::string, std::less<>>()}});
  Fails(none->Execute("ref.Add", {x, x}).Await(), {"ref.Add", "forbids", "fallback_ops"});
  Ok(none->Execute("tf.AddV2", {x, x}).Await());
  const auto some = MakeRuntime({"reference"}, {.policy = {.fallback_ops = {{"ref.Sum"}}}});
  Ok(some->Execute("ref.Sum", {x}).Await());
  Fails(some->Execute("ref.Add", {x, x}).Await(), {"forbids"});
  CHECK(some->report().fallback_ops == 1);
}

TEST_CASE("an unknown op suggests near names") {
  const auto runtime = MakeRuntime({"reference"});
  Fails(runtime->Execute("ref.Afine", {}).Await(),
        {"reference has no op ref.Afine", "Did you mean ref.Affine"});
  Fails(runtime->Execute("Affine", {}).Await(), {"no plugin owns", "ref.Affine"});
  Fails(runtime->Execute("aten::add", {}).Await(), {"aten::add.Tensor"});
  Fails(runtime->Execute(std::string_view("ref.Counter\0x", 13), {}).Await(), {"has no op"});
  CHECK(runtime->report().ops.empty());
}

TEST_CASE("a plugin that is missing, or loaded already, is refused with the cause") {
  const auto runtime = MakeRuntime({"reference"});
  Fails(runtime->LoadPlugin("reference"), {"loaded already"});
  Fails(runtime->LoadPlugin("absent"), {"libgangway_absent.so", "GANGWAY_PLUGIN_PATH"});
  Fails(MakeRuntime({})->LoadPlugin("reference", {.settings = {{"colour", "red"}}}), {"colour"});
  Fails(runtime->Adopt("torch", runtime.get()), {"not loaded"});
  Fails(runtime->Adopt("reference", nullptr), {"null"});
}

TEST_CASE("a weight is wrapped once, and its wrapper shows a write") {
  const auto runtime = MakeRuntime({"reference"});
  const DenseHostTensor memory = Iota({4});
  const TensorHandle weight = memory;
  for (int i = 0; i < 3; ++i) Ok(runtime->ExecuteSync("ref.Add", {weight, weight}));
  CHECK(runtime->ResetReport().bytes_shared == 16);
  *static_cast<float*>(Ok(memory.MutableData())) = 10;
  const Values sum = Ok(runtime->ExecuteSync("ref.Sum", {weight}));
  CHECK(runtime->report().bytes_shared == 0);
  CHECK(Read(*runtime, *sum[0].As<TensorHandle>()) == Floats{16});
}

TEST_CASE("a write to a copied argument is copied back, and a view of one is refused") {
  const auto runtime = MakeRuntime({"reference"});
  const Releases releases;
  const DenseHostTensor misaligned = releases.Lend(Iota({3}), 1);
  const Values result = Ok(runtime->ExecuteSync("ref.AddInPlace", {misaligned, Iota({3})}));
  CHECK(Ok(misaligned.ToVector<float>()) == Floats{0, 2, 4});
  CHECK(Fetch(*runtime, *result[0].As<TensorHandle>()).data() == misaligned.data());
  CHECK(CountCopies(runtime->report(), CopyReason::kWriteBack) == 1);
  Fails(runtime->ExecuteSync("ref.Identity", {misaligned}), {"a view must alias its base"});
  Fails(runtime->ExecuteSync("ref.Sum", {misaligned}, {}, {.copy = CopyPolicy::kNever}),
        {"misaligned"});
}

}  // namespace
}  // namespace gangway::test
