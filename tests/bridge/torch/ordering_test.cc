// Asynchronous ATen ops give the results of issue order, and wait for no more than that takes.
#include <cstring>
#include <latch>

#include "host_runtime/internal/base/status.h"
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

// Everything that depends on `x` stays pending until Finish, which runs the newest op first.
struct Held : Torch {
  explicit Held(std::shared_ptr<ManualQueue> manual = std::make_shared<ManualQueue>())
      : Torch({.work_queue = manual}), queue(std::move(manual)) {}

  void Finish(const DenseHostTensor& value) {
    promise.Set(value);
    queue->Drain();
  }
  // `tensor` itself, as the pending result of an op whose schema does not say that it is an alias.
  TensorHandle HiddenAliasOf(const TensorHandle& tensor) const {
    return Op("aten::type_as", {tensor, x});
  }

  std::shared_ptr<ManualQueue> queue;
  Promise<AnyTensor> promise;
  const TensorHandle x = promise.async();
};

TEST_CASE_METHOD(Held, "reads and writes through pending views happen in issue order") {
  const TensorHandle first = Op("aten::clone", {x});
  const TensorHandle row = Op("aten::select.int", {x, 0, 1});
  const TensorHandle column = Op("aten::select.int", {x, 1, 0});
  Op("aten::add_.Scalar", {row, 10});
  const TensorHandle second = Op("aten::clone", {x});
  Op("aten::neg_", {column});
  Op("aten::t_", {x});
  const TensorHandle third = Op("aten::clone", {x});
  Op("aten::mul_.Tensor", {row, row});
  CHECK_FALSE(first.IsReady());
  Finish(Iota({2, 2}));
  CHECK(Get(first) == Floats{0, 1, 2, 3});
  CHECK(Get(second) == Floats{0, 1, 12, 13});
  CHECK(Get(third) == Floats{0, -12, 1, 13});
  CHECK(Get(x) == Floats{0, 144, 1, 169});
}

TEST_CASE_METHOD(Held, "an adopted sparse tensor is ordered with parts that are adopted apart") {
  const Aten values = Aten::CopyOf(Host({2}, {1, 2}));
  const Aten indices = Aten::CopyOf(Host<int64_t>({1, 2}, {0, 2}));
  const Aten theirs = Ok(Plain("aten::sparse_coo_tensor.indices_size", {indices, values, {3}}))[0];
  const bool part_first = GENERATE(true, false);
  const TensorHandle first = Adopt(part_first ? values : theirs);
  const TensorHandle second = Adopt(part_first ? theirs : values);
  Op("aten::sub_.Tensor", {part_first ? first : second, x});
  const TensorHandle dense = Op("aten::to_dense", {part_first ? second : first});
  queue->Drain();
  Finish(Host({2}, {5, 5}));
  CHECK(Get(dense) == Floats{-4, 0, -3});
}

TEST_CASE_METHOD(Torch, "the manual's refill comes after the op that reads its memory") {
  const DenseHostTensor memory = Iota({1 << 16});
  const auto refill = [](const DenseHostTensor& own) {
    std::memset(Ok(own.MutableData()), 0, own.size_bytes());
  };
  const TensorHandle batch = memory;
  const Results sum = runtime->Execute("aten::sum", {batch});  // `batch` is over your own memory
  if (sum.Await().ok()) refill(memory);  // without the wait, it may sum the next batch
  CHECK(Get(sum[0]) == Floats{65535.0F * 32768});
  CHECK(Get(batch).back() == 0);
}

TEST_CASE_METHOD(Torch, "the manual's bound op writes its first argument") {
  const TensorHandle x = Iota({3});
  const TensorHandle y = Iota({3});
  const BoundOp sub = runtime->Bind("aten::sub_.Tensor", {{"alpha", 2}}).value();
  const Results results = sub({x, y});  // x -= 2 * y
  CHECK(Get(results[0]) == Floats{0, -1, -2});
  CHECK(Get(x) == Floats{0, -1, -2});
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "a handle has the shape that PyTorch's user gave its tensor") {
  const Aten theirs = Aten::CopyOf(Iota({2, 3}));
  const TensorHandle adopted = Adopt(theirs);
  Ok(Plain("aten::t_", {theirs}));
  CHECK(ShapeOf(adopted) == Ints{3, 2});
}

TEST_CASE_METHOD(Held, "a read waits for a write to a pending result that may alias its input") {
  const TensorHandle base = From(EachOrigin(), Iota({2}));
  const TensorHandle before = Op("aten::sub.Tensor", {base, x});
  Op("aten::add_.Scalar", {HiddenAliasOf(base), 10});
  const TensorHandle after = Op("aten::clone", {base});
  CHECK_FALSE(base.IsReady());
  Finish(Host({2}, {1, 1}));
  CHECK(Get(before) == Floats{-1, 0});
  CHECK(Get(after) == Floats{10, 11});
}

TEST_CASE_METHOD(Held, "a write waits for a read of a pending result that may alias it") {
  const TensorHandle base = From(EachOrigin(), Iota({2}));
  const TensorHandle before = Op("aten::clone", {HiddenAliasOf(base)});
  Op("aten::zero_", {base});
  Finish(Iota({2}));
  CHECK(Get(before) == Floats{0, 1});
  CHECK(Get(base) == Floats{0, 0});
}

TEST_CASE_METHOD(Held, "a pending set_ orders its tensor with its new source") {
  const TensorHandle source = From(EachOrigin(), Iota({2}));
  Op("aten::set_.source_Tensor", {x, source});
  const TensorHandle before = Op("aten::clone", {source});
  Op("aten::add_.Scalar", {x, 10});
  const TensorHandle after = Op("aten::clone", {source});
  Op("aten::neg_", {source});
  Finish(Iota({5}));
  CHECK(Get(before) == Floats{0, 1});
  CHECK(Get(after) == Floats{10, 11});
  CHECK(Get(x) == Floats{-10, -11});
}

TEST_CASE_METHOD(Held, "the running statistics of a pending batch norm are not read early") {
  const TensorHandle mean = Host({1}, {0});
  Op("aten::native_batch_norm", {x, {}, {}, mean, Host({1}, {1}), true, 1.0, 1e-5});
  const TensorHandle after = Op("aten::clone", {mean});
  Finish(Iota({5, 1}));
  CHECK(Get(after) == Floats{2});
}

TEST_CASE_METHOD(Held, "a sparse tensor is ordered with its values") {
  const TensorHandle values = Op("aten::neg", {x});
  const TensorHandle given =
      Op("aten::sparse_coo_tensor.indices_size", {Host<int64_t>({1, 2}, {0, 1}), values, {2}});
  const TensorHandle made = Op("aten::to_sparse", {x});
  const TensorHandle taken = Op("aten::_values", {Op("aten::detach", {made})});
  Finish(Host({2}, {1, 2}));

  Promise<AnyTensor> later;
  Op("aten::copy_", {values, later.async()});
  Op("aten::copy_", {taken, later.async()});
  const TensorHandle after[] = {Op("aten::to_dense", {given}), Op("aten::to_dense", {made})};
  queue->Drain();
  later.Set(Host({2}, {8, 9}));
  queue->Drain();
  for (const TensorHandle& dense : after) CHECK(Get(dense) == Floats{8, 9});
}

TEST_CASE_METHOD(Held, "two adopted views of one PyTorch tensor are ordered") {
  const Aten base = Aten::CopyOf(Iota({4}));
  const TensorHandle head = Adopt(Ok(Plain("aten::narrow", {base, 0, 0, 3}))[0]);
  Op("aten::copy_", {head, x});
  const TensorHandle tail = Adopt(Ok(Plain("aten::narrow", {base, 0, 2, 2}))[0]);
  const TensorHandle after = Op("aten::clone", {tail});
  Finish(Host({3}, {7, 8, 9}));
  CHECK(Get(after) == Floats{9, 3});
}

TEST_CASE_METHOD(Held, "random ops draw in issue order, also past one that fails") {
  SeedAten(7);
  const Aten shape = Aten::CopyOf(Iota({4}));
  const Aten expected[] = {Ok(Plain("aten::rand_like", {shape}))[0],
                           Ok(Plain("aten::randn", {{4}}))[0],
                           Ok(Plain("aten::uniform_", {shape}))[0]};
  SeedAten(7);
  const TensorHandle first = Op("aten::rand_like", {x});
  const TensorHandle failed = Op("aten::rand", {{-1}});
  const TensorHandle second = Op("aten::randn", {{4}});
  const TensorHandle third = Op("aten::uniform_", {Iota({4})});
  CHECK_FALSE(second.IsReady());
  Finish(Iota({4}));
  Fails(failed.Await(), {"aten::rand"});
  CHECK(Get(first) == ValuesOf(expected[0]));
  CHECK(Get(second) == ValuesOf(expected[1]));
  CHECK(Get(third) == ValuesOf(expected[2]));
}

TEST_CASE_METHOD(Held, "pure ops on one input are all runnable at once, ahead of a later write") {
  const TensorHandle results[] = {Op("aten::neg", {x}), Op("aten::sum", {x}),
                                  Op("aten::add.Tensor", {x, x})};
  Op("aten::zero_", {x});
  promise.Set(Iota({3}));
  CHECK(queue->size() == std::size(results));
  queue->Drain();
  CHECK(Get(results[0]) == Floats{0, -1, -2});
  CHECK(Get(results[1]) == Floats{3});
  CHECK(Get(results[2]) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(Held, "ops on other tensors pass a pending write and a pending random op") {
  const TensorHandle y = Iota({2});
  Op("aten::uniform_", {x});
  Op("aten::sub_.Scalar", {y, 1});
  const TensorHandle result = Op("aten::neg", {y});
  queue->Drain();
  REQUIRE(result.IsReady());
  CHECK(Get(result) == Floats{1, 0});
  Finish(Iota({2}));
}

TEST_CASE("readers of one ATen result run on the pool at the same time") {
  const Torch torch({.work_queue = MakeThreadPool(2)});
  std::latch both(2);
  Ok(torch.runtime->AddKernel("test.meet", [&](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const DenseTensor input, call.Dense(call.args()[0]));
    both.arrive_and_wait();
    return Values{input.num_elements()};
  }));
  Promise<AnyTensor> promise;
  const TensorHandle result = torch.Op("aten::neg", {promise.async()});
  const Results first = torch.runtime->Execute("test.meet", {result});
  const Results second = torch.runtime->Execute("test.meet", {result});
  promise.Set(Iota({3}));
  CHECK(*Ok(first.Await())[0].As<int64_t>() == 3);
  CHECK(*Ok(second.Await())[0].As<int64_t>() == 3);
}

}  // namespace
}  // namespace gangway::test
