// Writes and state around TensorFlow, whose values never change once it holds them.
#include <catch2/generators/catch_generators.hpp>
#include <optional>

#include "gangway/views.h"
#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

// Every way to add 10 to a float32[1,2] in place.
class Writers {
 public:
  explicit Writers(RuntimeOptions options = {}) : rt(tf.Connect(std::move(options))) {
    Ok(rt->LoadPlugin("reference"));
    tf.AddFunction("add_in_place", {DType::kFloat32, DType::kInt32, DType::kFloat32},
                   {{"Identity", {0}}, {"InplaceAdd", {3, 1, 2}}}, {4});
  }

  Results AddTen(std::string_view op, const TensorHandle& x) {
    const DenseHostTensor ten = Host({1, 2}, {10, 10});
    if (op == "ref.AddInPlace") return rt->Execute(op, {x, ten});
    return rt->Execute(op, {x, Host<int32_t>({1}, {0}), ten});
  }

  Embedder tf;
  std::unique_ptr<Runtime> rt;
};

std::string AnyWriter() {
  return GENERATE(as<std::string>(), "tf.InplaceAdd", "tf.add_in_place", "ref.AddInPlace");
}

TEST_CASE_METHOD(Writers, "a write shows in the caller's tensor, even one that had to be copied") {
  const std::string op = AnyWriter();
  const size_t misalignment = GENERATE(0, 4);
  CAPTURE(op, misalignment);
  const DenseHostTensor memory = Releases().Lend(Iota({1, 2}), misalignment);
  const void* const address = memory.data();
  const TensorHandle x = memory;
  for (int i = 0; i < 2; ++i) Ok(AddTen(op, x).Await());
  CHECK(Read(*rt, x) == Floats{20, 21});
  CHECK(Ok(memory.ToVector<float>()) == Floats{20, 21});
  CHECK(memory.data() == address);
  CHECK(Read(*rt, rt->Execute("tf.Neg", {x})[0]) == Floats{-20, -21});
}

TEST_CASE_METHOD(Writers, "an op that has finished holds nothing that could stop the next write") {
  // Each returns its argument's bytes, so a result that lingered would still hold them.
  const std::string op = GENERATE("tf.InplaceAdd", "tf.add_in_place");
  const bool sync = GENERATE(false, true);
  CAPTURE(op, sync);
  const TensorHandle x = Releases().Lend(Iota({1, 2}));
  const Value args[] = {x, Host<int32_t>({1}, {0}), Host({1, 2}, {1, 1})};
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    refused += (sync ? rt->ExecuteSync(op, args) : rt->Execute(op, args).Await()).ok() ? 0 : 1;
  }
  CHECK(refused == 0);
  CHECK(Read(*rt, x) == Floats{2000, 2001});
}

TEST_CASE_METHOD(Writers, "a read-only buffer is never written") {
  const std::string op = AnyWriter();
  const size_t misalignment = GENERATE(0, 4);
  CAPTURE(op, misalignment);
  const DenseHostTensor memory = Releases().Lend(Iota({1, 2}), misalignment, {.read_only = true});
  Fails(AddTen(op, memory).Await(), {op, "read-only"});
  Fails(AddTen(op, rt->Execute("tf.Identity", {memory})[0]).Await(), {op, "read-only"});
  CHECK(Ok(memory.ToVector<float>()) == Floats{0, 1});
}

TEST_CASE_METHOD(Writers, "a buffer that TensorFlow owns is never written") {
  const std::string op = AnyWriter();
  const bool as_dense = GENERATE(false, true);
  CAPTURE(op, as_dense);
  const TfHandle kept = tf.Run("Square", {tf.Wrap(Host({1, 2}, {2, 3})).get()});
  TensorHandle x = Adopt(*rt, tf.Run("Identity", {kept.get()}));
  if (as_dense) {
    const DenseHostTensor dense = Fetch(*rt, x);
    CHECK(dense.data() == AddressOf(kept.get()));
    Fails(dense.MutableData(), {"read-only"});
    x = dense;
  }
  Fails(AddTen(op, x).Await(), {op, "read-only"});
  CHECK(Ok(Seen(kept.get()).ToVector<float>()) == Floats{4, 9});
}

TEST_CASE_METHOD(Writers, "a write of ours never changes a value that TensorFlow still holds") {
  const std::string op = AnyWriter();
  const std::string holder = GENERATE("handle", "identity", "variable", "dense view");
  CAPTURE(op, holder);
  const TensorHandle x = Iota({1, 2});
  TfHandle handle(nullptr, TFE_DeleteTensorHandle);
  TensorHandle held;
  if (holder == "handle") handle = Retain(InTensorFlow(*rt, x));
  if (holder == "identity") held = rt->Execute("tf.Identity", {x})[0];
  if (holder == "variable") held = NewResource(*rt, x);
  if (holder == "dense view") held = Fetch(*rt, rt->Execute("tf.Identity", {x})[0]);

  for (int i = 0; i < 2; ++i) Ok(AddTen(op, x).Await());
  CHECK(Read(*rt, x) == Floats{20, 21});
  if (holder == "variable") held = ReadResource(*rt, held);
  CHECK(Ok((handle ? Seen(handle.get()) : Fetch(*rt, held)).ToVector<float>()) == Floats{0, 1});
  CHECK(CountCopies(rt->report(), CopyReason::kStillHeld) >= 1);
}

TEST_CASE_METHOD(Writers, "a write copies nothing once TensorFlow has let go") {
  const std::string op = AnyWriter();
  CAPTURE(op);
  const TensorHandle x = Iota({1, 2});
  const TensorHandle before = rt->Execute("tf.Neg", {x})[0];
  Ok(AddTen(op, x).Await());
  CHECK(Read(*rt, rt->Execute("tf.Neg", {x})[0]) == Floats{-10, -11});
  CHECK(Read(*rt, before) == Floats{0, -1});
  CHECK(CountCopies(rt->report()) == 0);
}

TEST_CASE_METHOD(Writers, "a write fails if TensorFlow holds bytes that cannot move") {
  const std::string op = AnyWriter();
  CAPTURE(op);
  const DenseHostTensor foreign = Releases().Lend(Iota({1, 2}));
  const TfHandle handle = Retain(InTensorFlow(*rt, foreign));
  Fails(foreign.MutableData(), {"holds"});
  Fails(AddTen(op, foreign).Await(), {op, "holds"});
  CHECK(Ok(Seen(handle.get()).ToVector<float>()) == Floats{0, 1});
}

TEST_CASE("the copy that spares TensorFlow's value can be forbidden") {
  Writers writers({.policy = {.allow_copies = false}});
  const TensorHandle x = Iota({1, 2});
  const TfHandle handle = Retain(InTensorFlow(*writers.rt, x));
  Fails(writers.AddTen(AnyWriter(), x).Await(), {"still-held"});
  CHECK(Ok(Seen(handle.get()).ToVector<float>()) == Floats{0, 1});
}

TEST_CASE_METHOD(Writers,
                 "the result of a TensorFlow write is a value that later writes leave alone") {
  const TensorHandle x = Iota({1, 2});
  const TensorHandle first = AddTen("tf.InplaceAdd", x)[0];
  const TensorHandle second = AddTen(AnyWriter(), x)[0];
  CHECK(Read(*rt, second) == Floats{20, 21});
  CHECK(Read(*rt, first) == Floats{10, 11});
}

TEST_CASE_METHOD(Writers, "a direct write is seen by the next TensorFlow op") {
  const bool transposed = GENERATE(false, true);
  const DenseHostTensor memory = Iota({2, 2});
  const TensorHandle x = transposed ? Ok(Permute(memory, {1, 0})) : memory;
  CHECK(Read(*rt, rt->Execute("tf.Neg", {x})[0]).back() == -3);
  Ok(rt->Synchronize());
  static_cast<float*>(Ok(memory.MutableData()))[3] = 42;
  CHECK(Read(*rt, rt->Execute("tf.Neg", {x})[0]).back() == -42);
}

TEST_CASE_METHOD(Writers,
                 "TensorFlow's updates of a variable leave the tensor it came from alone") {
  const bool read_only = GENERATE(false, true);
  const DenseHostTensor memory = Releases().Lend(Iota({1, 2}), 0, {.read_only = read_only});
  const TensorHandle variable = NewResource(*rt, memory);
  const DenseHostTensor before = Fetch(*rt, ReadResource(*rt, variable));
  CHECK(before.data() == memory.data());
  const DenseHostTensor ten = Host({1, 2}, {10, 10});
  Ok(rt->ExecuteSync("tf.AssignAddVariableOp", {variable, ten}));
  const DenseHostTensor between = Fetch(*rt, ReadResource(*rt, variable));
  Ok(rt->ExecuteSync("tf.ResourceScatterAdd", {variable, Host<int32_t>({1}, {0}), ten}));
  CHECK(Read(*rt, ReadResource(*rt, variable)) == Floats{20, 21});
  CHECK(Ok(between.ToVector<float>()) == Floats{10, 11});
  CHECK(Ok(memory.ToVector<float>()) == Floats{0, 1});
}

TEST_CASE("TensorFlow reuses no imported buffer for a result or an update") {
  const auto runtime = MakeRuntime({"tensorflow"});
  alignas(64) float memory[2] = {1, 2};
  // Each import is gone before TensorFlow runs again, which leaves it the only reference.
  const auto import = [&] {
    return Ok(DenseHostTensor::Create(Ok(Buffer::Adopt(memory, sizeof(memory), 0)), DType::kFloat32,
                                      Ok(Layout::Compact({2}))));
  };
  CHECK(Read(*runtime, runtime->Execute("tf.Neg", {import()})[0]) == Floats{-1, -2});
  const TensorHandle variable = NewResource(*runtime, import());
  Ok(runtime->ExecuteSync("tf.AssignAddVariableOp", {variable, Host({2}, {10, 10})}));
  CHECK(Read(*runtime, ReadResource(*runtime, variable)) == Floats{11, 12});
  CHECK(Floats(memory, memory + 2) == Floats{1, 2});
}

TEST_CASE("TensorFlow's reads and our writes of one tensor keep issue order") {
  const auto queue = std::make_shared<ManualQueue>();
  Writers writers({.work_queue = queue});
  const std::string op = AnyWriter();
  Promise<DenseHostTensor> gate;
  const TensorHandle x = gate.async();
  std::vector<TensorHandle> reads;
  for (int i = 0; i < 6; ++i) {
    reads.push_back(writers.rt->Execute(i % 2 == 0 ? "tf.Identity" : "tf.Abs", {x})[0]);
    CHECK_FALSE(writers.AddTen(op, x).values().IsReady());
  }
  gate.Set(Iota({1, 2}));
  queue->Drain();
  for (size_t i = 0; i < reads.size(); ++i) {
    const auto added = static_cast<float>(10 * i);
    CHECK(Read(*writers.rt, reads[i]) == Floats{added, added + 1});
  }
}

TEST_CASE("stateful TensorFlow ops keep issue order when their inputs arrive in reverse") {
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime = MakeRuntime({"tensorflow"}, {.work_queue = queue});
  const TensorHandle variable =
      runtime->Execute("tf.VarHandleOp", {}, {{"dtype", DType::kFloat32}, {"shape", {1}}})[0];
  std::vector<Promise<DenseHostTensor>> gates(6);
  std::vector<TensorHandle> reads;
  for (size_t i = 0; i < gates.size(); ++i) {
    const char* op = i % 3 == 0 ? "tf.AssignVariableOp" : "tf.AssignAddVariableOp";
    CHECK_FALSE(runtime->Execute(op, {variable, gates[i].async()}).values().IsReady());
    reads.push_back(ReadResource(*runtime, variable));
  }
  // A pure op does not queue behind them.
  const TensorHandle pure = runtime->Execute("tf.Neg", {Iota({1})})[0];
  queue->Drain();
  CHECK(pure.IsReady());
  for (size_t i = gates.size(); i-- > 0;) {
    CHECK_FALSE(reads[i].IsReady());
    gates[i].Set(Host({1}, {static_cast<float>(1 << i)}));
    queue->Drain();
  }
  Floats seen;
  for (const TensorHandle& read : reads) seen.push_back(Read(*runtime, read)[0]);
  CHECK(seen == Floats{1, 3, 7, 8, 24, 56});
}

TEST_CASE("random TensorFlow ops draw in issue order, as they do one at a time") {
  const std::vector<Attr> attrs = {{"dtype", DType::kFloat32}, {"seed", 7}, {"seed2", 11}};
  const DenseHostTensor shape = Host<int32_t>({1}, {3});
  const auto sequential = MakeRuntime({"tensorflow"});
  const auto runtime = MakeRuntime({"tensorflow"}, {.work_queue = MakeThreadPool(4)});
  std::vector<Promise<DenseHostTensor>> gates(20);
  std::vector<TensorHandle> draws;
  draws.reserve(gates.size());
  for (const Promise<DenseHostTensor>& gate : gates) {
    draws.push_back(runtime->Execute("tf.RandomUniform", {gate.async()}, attrs)[0]);
  }
  for (size_t i = gates.size(); i-- > 0;) gates[i].Set(shape);
  for (const TensorHandle& draw : draws) {
    const Values expected = Ok(sequential->ExecuteSync("tf.RandomUniform", {shape}, attrs));
    CHECK(Read(*runtime, draw) == Read(*sequential, *expected[0].As<TensorHandle>()));
  }
  CHECK(Read(*runtime, draws[0]) != Read(*runtime, draws[1]));
}

}  // namespace
}  // namespace gangway::test
