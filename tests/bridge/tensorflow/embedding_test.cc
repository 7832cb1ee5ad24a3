// TensorFlow as an embedder sets it up: its context and handles, device names, policy, the report,
// and the native kernels that stand in for its ops.
#include <unistd.h>

#include <bit>
#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <limits>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gangway/views.h"
#include "tensorflow/c/eager/c_api_experimental.h"
#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

TEST_CASE("an embedder's handle goes through an op, and the result back into its own code") {
  const bool async = GENERATE(false, true);
  const Embedder tf(async);
  auto runtime = tf.Connect();
  const TfHandle x = tf.Wrap(Iota({3}));
  const TensorHandle adopted = Adopt(*runtime, tf.Run("Square", {x.get()}));
  CHECK(Ok(adopted.Await()).Describe() == "float32[3] on cpu:0");
  const LegacyTensor result = InTensorFlow(*runtime, runtime->Execute("tf.Neg", {adopted})[0]);
  CHECK(runtime->report().conversions.empty());

  runtime.reset();
  CHECK(Ok(Seen(tf.Run("AddV2", {Borrow(result), x.get()}).get()).ToVector<float>()) ==
        Floats{0, 0, -2});
  TFE_Executor* executor = TFE_ContextGetExecutorForThread(tf.context());
  CHECK(TFE_ExecutorIsAsync(executor) == async);
  TFE_DeleteExecutor(executor);
}

TEST_CASE("borrowing gives the adopted handle itself any number of times, and takes no reference") {
  const Embedder tf;
  const auto runtime = tf.Connect();
  const Releases releases;
  TfHandle handle = tf.Wrap(Iota({3}), releases.Owner());
  TFE_TensorHandle* const original = handle.get();
  std::optional tensor = InTensorFlow(*runtime, Adopt(*runtime, std::move(handle)));
  for (int i = 0; i < 3; ++i) CHECK(Borrow(*tensor) == original);
  CHECK(releases.count() == 0);
  tensor.reset();
  CHECK(releases.count() == 1);
}

TEST_CASE("a handle that is not adopted stays the embedder's") {
  const Embedder tf;
  const auto runtime = tf.Connect();
  const Releases releases;
  TfHandle handle = tf.Wrap(Iota({3}), releases.Owner());
  Fails(runtime->Adopt("torch", handle.get()), {"torch"});
  Fails(runtime->Adopt("dense_host", handle.get()), {"dense_host"});
  Fails(runtime->Adopt("tensorflow", nullptr), {"null"});
  CHECK(releases.count() == 0);
  handle.reset();
  CHECK(releases.count() == 1);
}

TEST_CASE("files that were to be written are there once the runtime has gone") {
  const std::string path = std::filesystem::temp_directory_path() / absl::StrCat("gw", getpid());
  for (int i = 0; i < 10; ++i) {
    const auto text = [](std::string value) {
      return Ok(StringHostTensor::Create({}, {std::move(value)}));
    };
    (void)MakeRuntime({"tensorflow"})->Execute("tf.WriteFile", {text(path), text("four")});
    CHECK(std::filesystem::file_size(path) == 4);
    std::filesystem::remove(path);
  }
}

TEST_CASE("a bad TensorFlow option is refused, and the plugin can be loaded afterwards") {
  const Embedder tf;
  const auto runtime = MakeRuntime({});
  const auto load = [&](const char* key, const char* value, void* context = nullptr) {
    return runtime->LoadPlugin("tensorflow", {.context = context, .settings = {{key, value}}});
  };
  Fails(runtime->ExecuteSync("tf.Neg", {Iota({2})}), {"tf.Neg", "plugin"});
  Fails(load("threads", "1"), {"unknown option 'threads'", "intra_op_threads"});
  Fails(load("intra_op_threads", "-1"), {"intra_op_threads", "'-1'"});
  Fails(load("visible_devices", "all"), {"visible_devices", "'all'"});
  Fails(load("config", "no_such_field: 1"), {"ConfigProto"});
  Fails(load("intra_op_threads", "1", tf.context()), {"existing TFE_Context"});
  Ok(load("config", "intra_op_parallelism_threads: 1"));
  CHECK(Read(*runtime, runtime->Execute("tf.Neg", {Iota({2})})[0]) == Floats{0, -1});
}

TEST_CASE("TensorFlow's names for the host resolve, and others list the known devices") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const char* const full = "/job:localhost/replica:0/task:0/device:CPU:0";
  for (const char* name : {full, "/device:CPU:0", "CPU:0", "/CPU:0", "/cpu:0", "cpu:0"}) {
    CAPTURE(name);
    CHECK(Ok(runtime->FindDevice(name)) == Device::Cpu());
  }
  for (const char* name : {"/job:worker/replica:0/task:1/device:CPU:0", "/device:GPU:0", "GPU:0",
                           "cuda:0", "/device:TPU:0", "CPU:1", "PU:0", ""}) {
    CAPTURE(name);
    Fails(runtime->FindDevice(name), {name, full});
  }
}

TEST_CASE("a policy allows every fallback, none, or a listed set") {
  using Allowed = std::set<std::string, std::less<>>;
  const DenseHostTensor x = Iota({2});
  for (const Allowed& allowed : {Allowed{}, Allowed{"tf.Neg"}, Allowed{"tf.Neg", "tf.AddV2"}}) {
    CAPTURE(allowed);
    const auto runtime = MakeRuntime({"tensorflow"}, {.policy = {.fallback_ops = allowed}});
    const auto check = [&](const char* op, absl::Span<const Value> args) {
      const absl::Status status = runtime->Execute(op, args).Await().status();
      allowed.contains(op) ? Ok(status) : Fails(status, {op, "fallback_ops"});
    };
    check("tf.Neg", {x});
    check("tf.Square", {x});
    check("tf.AddV2", {Host<int32_t>({}, {1}), Host<int32_t>({}, {1})});  // which is declined
    CHECK(Read(*runtime, runtime->Execute("tf.AddV2", {x, x})[0]) == Floats{0, 2});
    CHECK(runtime->report().fallback_ops == allowed.size());
  }
}

TEST_CASE("the report says what fell back to TensorFlow, and what that shared and copied") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const DenseHostTensor x = Iota({4, 4});
  const TensorHandle sum = runtime->Execute("tf.AddV2", {x, x})[0];
  const TensorHandle product = runtime->Execute("tf.MatMul", {sum, Ok(Permute(x, {1, 0}))})[0];
  const TensorHandle shifted = runtime->Execute("tf.AddV2", {product, Iota({4})})[0];
  CHECK(Read(*runtime, shifted)[1] == 77);

  const Report report = runtime->ResetReport();
  CHECK(report.native_ops == 1);
  CHECK(report.fallback_ops == 2);
  CHECK(report.bytes_shared == 64 + 64 + 16 + 64);
  CHECK(report.bytes_copied == 64);
  CHECK(report.host_syncs == 0);
  CHECK(OpIn(report, "tf.AddV2").calls == 2);
  CHECK(OpIn(report, "tf.AddV2").declined_calls == 1);
  CHECK(OpIn(report, "tf.MatMul").fallback_calls == 1);
  CHECK(OpIn(report, "tf.MatMul").bytes_copied == 64);
  REQUIRE(report.ops.size() == 2);
  CHECK(report.ops[0].fallback_ns >= report.ops[1].fallback_ns);
  CHECK(absl::StrContains(report.ToJson(), R"("reason":"strided","count":1,"bytes":64)"));
  CHECK(absl::StrContains(report.ToTable(), "1 declined"));
  CHECK(runtime->report().ops.empty());
}

std::vector<uint32_t> Bits(const Floats& values) {
  std::vector<uint32_t> bits;
  for (const float value : values) bits.push_back(std::bit_cast<uint32_t>(value));
  return bits;
}

TEST_CASE("native add, multiply and relu equal TensorFlow's bit for bit") {
  const auto native = MakeRuntime({"tensorflow"});
  const auto legacy = MakeRuntime({"tensorflow"}, {.builtin_kernels = false});
  using Limits = std::numeric_limits<float>;
  const Floats specials = {0.0F,
                           -0.0F,
                           1.5F,
                           -0.1F,
                           Limits::max(),
                           Limits::lowest(),
                           Limits::denorm_min(),
                           -Limits::denorm_min(),
                           Limits::infinity(),
                           -Limits::infinity(),
                           Limits::quiet_NaN()};
  // Every pair, alone and in a run that is long enough for both to vectorise.
  std::vector<std::pair<Floats, Floats>> inputs(1);
  for (const float a : specials) {
    for (const float b : specials) {
      inputs[0].first.push_back(a);
      inputs[0].second.push_back(b);
      inputs.push_back({{a}, {b}});
    }
  }
  for (const auto& [a, b] : inputs) {
    const Value args[] = {Host({std::ssize(a)}, a), Host({std::ssize(b)}, b)};
    for (const std::string_view op : {"tf.AddV2", "tf.Mul", "tf.Relu"}) {
      CAPTURE(op, a, b);
      const absl::Span<const Value> used(args, op == "tf.Relu" ? 1 : 2);
      const Floats expected = Read(*legacy, legacy->Execute(op, used)[0]);
      CHECK(Bits(Read(*native, native->Execute(op, used)[0])) == Bits(expected));
    }
  }
  CHECK(native->report().fallback_ops == 0);
  CHECK(legacy->report().native_ops == 0);
}

TEST_CASE("native kernels decline what they do not cover, and TensorFlow runs it") {
  const auto runtime = MakeRuntime({"tensorflow"});
  const auto run = [&](std::string_view op, absl::Span<const Value> args) {
    return runtime->Execute(op, args)[0];
  };
  const DenseHostTensor doubles = Host<double>({2}, {-1, 2});
  CHECK(Read(*runtime, run("tf.AddV2", {Iota({2, 1}), Iota({2})})) == Floats{0, 1, 1, 2});
  CHECK(Read(*runtime, run("tf.Mul", {Iota({1, 2}), Iota({2, 1})})) == Floats{0, 0, 0, 1});
  CHECK(Read<double>(*runtime, run("tf.Mul", {doubles, doubles})) == std::vector<double>{1, 4});
  CHECK(Read<double>(*runtime, run("tf.Relu", {doubles})) == std::vector<double>{0, 2});
  const Report report = runtime->report();
  CHECK(report.native_ops == 0);
  CHECK(report.fallback_ops == 4);
  for (const Report::Op& op : report.ops) CHECK(op.declined_calls == op.calls);
  CHECK(CountCopies(report) == 0);
}

TEST_CASE("native and TensorFlow ops take turns on the host without a copy") {
  const auto runtime = MakeRuntime({"tensorflow"}, {.policy = {.allow_copies = false}});
  TensorHandle x = Iota({3});
  for (int i = 0; i < 5; ++i) {
    x = runtime->Execute("tf.Neg", {runtime->Execute("tf.AddV2", {x, x})[0]})[0];
  }
  CHECK(Read(*runtime, x) == Floats{0, -32, -64});
  CHECK(runtime->report().native_ops == 5);
  CHECK(runtime->report().fallback_ops == 5);
}

}  // namespace
}  // namespace gangway::test
