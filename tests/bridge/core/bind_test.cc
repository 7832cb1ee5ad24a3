// Bound ops, and what every small call must get right.
#include <latch>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "gangway/views.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

// Runs a random program, and gives everything that a user could see of it.
std::string TranscriptOf(unsigned seed, bool bound) {
  const CallOptions options;
  const auto here = std::source_location::current();
  const auto runtime = MakeRuntime({"reference"});
  const Releases releases;
  std::vector<TensorHandle> tensors = {Iota({2, 2}), Iota({3}), Ok(Permute(Iota({2, 2}), {1, 0})),
                                       releases.Lend(Iota({2, 2}), 1),
                                       releases.Lend(Iota({2, 2}), 0, {.read_only = true})};
  std::minstd_rand random(seed);
  std::string seen;
  for (int step = 0; step < 30; ++step) {
    const TensorHandle a = tensors[random() % tensors.size()];
    const TensorHandle b = tensors[random() % tensors.size()];
    const std::pair<const char*, std::vector<Value>> calls[] = {
        {"tf.AddV2", {a, b}}, {"ref.Add", {a, b}},    {"ref.Affine", {a, 0.5, 1.0}},
        {"ref.Sum", {a}},     {"ref.Transpose", {a}}, {"ref.AddInPlace", {a, b}},
        {"tf.Relu", {a}}};
    if (const auto shared = runtime->Get(a, "reference", options); random() % 4 == 0)
      tensors.emplace_back(shared);
    const auto& [op, args] = calls[random() % std::size(calls)];
    const absl::StatusOr<Values> values = bound ? Ok(runtime->Bind(op)).Sync(args, {}, here)
                                                : runtime->ExecuteSync(op, args, {}, options, here);
    seen += values.status().ToString();
    if (!values.ok()) continue;
    tensors.push_back(*values->front().As<TensorHandle>());
    if (random() % 2 == 0)
      seen += BytesOf(Ok(runtime->Get<DenseHostTensor>(tensors.back(), options)));
  }
  const Report report = runtime->report();
  absl::StrAppend(&seen, report.native_ops, " ", report.fallback_ops, " ", report.bytes_shared, " ",
                  report.bytes_copied);
  for (const Report::Conversion& row : report.conversions)
    absl::StrAppend(&seen, " ", row.name, " ", row.calls);
  return seen;
}

TEST_CASE("a bound op gives the values, errors and report of one that is called by name") {
  for (unsigned seed = 1; seed <= 100; ++seed) {
    CAPTURE(seed);
    CHECK(TranscriptOf(seed, true) == TranscriptOf(seed, false));
  }
}

std::vector<float> FloatsOf(Runtime& runtime, const TensorHandle& tensor) {
  return Ok(Ok(runtime.Get<DenseHostTensor>(tensor)).ToVector<float>());
}

TEST_CASE("a bound op keeps its attributes, and takes more with each call") {
  const auto runtime = MakeRuntime({"reference"});
  std::optional<BoundOp> op = Ok(runtime->Bind("ref.Affine", {{"scale", 2.0}}));
  CHECK(FloatsOf(*runtime, (*op)({Iota({2})}, {{"shift", 1.0}})[0]) == std::vector<float>{1, 3});
  Fails(op->Sync({Iota({2})}, {{"scale", 3.0}, {"shift", 1.0}}), {"ref.Affine", "scale"});

  Promise<AnyTensor> input;
  const Results pending = (*op)({TensorHandle(input.async())}, {{"shift", 5.0}});
  op.reset();
  input.Set(AnyTensor(Iota({2})));
  CHECK(FloatsOf(*runtime, pending[0]) == std::vector<float>{5, 7});
}

TEST_CASE("binding refuses an unknown op, device or attribute name") {
  const auto runtime = MakeRuntime({"reference"});
  Fails(runtime->Bind("ref.Ad"), {"cannot bind ref.Ad", "Did you mean ref.Add"});
  Fails(runtime->Bind("ref.Add", {}, {.device = Device::Gpu(3)}), {"gpu:3"});
  Fails(runtime->Bind("ref.Add", {{"", 1}}), {"name is empty"});
}

TEST_CASE("a bound op uses a kernel that is added later, and falls back when that declines") {
  const auto runtime = MakeRuntime({"reference"});
  const BoundOp sum = Ok(runtime->Bind("ref.Sum"));
  CHECK(FloatsOf(*runtime, sum({Iota({4})})[0]) == std::vector<float>{6});
  Ok(runtime->AddKernel("ref.Sum", [](KernelCall& call) -> absl::StatusOr<Values> {
    if (Ok(call.Peek(call.args()[0])).shape()[0] != 4) return Decline();
    return Values{Iota({1})};
  }));
  CHECK(FloatsOf(*runtime, sum({Iota({4})})[0]) == std::vector<float>{0});
  CHECK(FloatsOf(*runtime, sum({Iota({3})})[0]) == std::vector<float>{3});
  CHECK(runtime->report().native_ops == 1);
  CHECK(runtime->report().fallback_ops == 2);
}

TEST_CASE("a bound op can be dropped after its runtime") {
  auto runtime = MakeRuntime({"reference"});
  const BoundOp op = Ok(runtime->Bind("ref.Sum"));
  const TensorHandle sum = op({Iota({4})})[0];
  CHECK(FloatsOf(*runtime, sum) == std::vector<float>{6});
  runtime.reset();
}

TEST_CASE("the report misses nothing that many threads count at once") {
  constexpr int kThreads = 20;  // more than have a shard of their own
  constexpr int kShares = 200;
  const auto runtime = MakeRuntime({"reference"});
  const TensorHandle common = Iota({4});
  std::atomic<int> failures = 0;
  uint64_t bytes = 0;
  {
    std::latch started(kThreads);
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < kShares; ++i) {
          if (!runtime->Get(common, "reference").ok()) ++failures;
          if (i == 0) started.arrive_and_wait();
        }
      });
    }
    for (int i = 0; i < 10; ++i) bytes += runtime->ResetReport().bytes_shared;
  }
  CHECK(failures == 0);
  CHECK(bytes + runtime->report().bytes_shared == sizeof(float) * 4 * kThreads * kShares);
}

TEST_CASE("a replaced conversion is used even for the smallest op") {
  const auto runtime = MakeRuntime({"reference"});
  const auto refuse = [](const DenseHostTensor& /*tensor*/,
                         const ConversionContext& /*context*/) -> absl::StatusOr<LegacyTensor> {
    return absl::InternalError("mine");
  };
  Ok(runtime->registry().Add("refuse", Cost::kShare, refuse, {.replace = true, .to = "reference"}));
  Fails(runtime->ExecuteSync("ref.Sum", {Iota({2})}), {"mine"});
}

struct Liar {
  static constexpr std::string_view kTypeName = "liar";
  DType dtype() const { return declared; }
  Dims shape() const { return {&size, 1}; }
  Device device() const { return Device::Cpu(); }

  DType declared;
  int64_t size;
};

TEST_CASE("a conversion that changes the dtype or the shape is an error") {
  const auto runtime = MakeRuntime({});
  Ok(runtime->registry().Add(
      "lie", Cost::kCopy,
      [](const Liar& /*liar*/, const ConversionContext& /*context*/) { return Iota({1}); }));
  const Liar longer = {DType::kFloat32, 8};
  Fails(runtime->ExecuteSync("tf.AddV2", {longer, longer}),
        {"conversion lie", "float32[1]", "must keep"});
  Fails(runtime->Get<DenseHostTensor>(Liar{DType::kInt32, 1}), {"must keep"});
}

TEST_CASE("an integer that does not fit fails its op") {
  Fails(MakeRuntime({"reference"})->ExecuteSync("ref.Split", {Iota({2}), UINT64_MAX}),
        {"18446744073709551615", "int64"});
}

}  // namespace
}  // namespace gangway::test
