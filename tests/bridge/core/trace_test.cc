// The timeline that RuntimeOptions::trace_path asks for.
#include <sys/resource.h>

#include <thread>

#include "child.h"
#include "gate.h"
#include "traces.h"

namespace gangway::test {
namespace {

TEST_CASE("a trace shows ops, and inside them their conversions and copies") {
  const TraceFile trace;
  const auto runtime = MakeRuntime({"reference"}, {.trace_path = trace.path});
  CHECK(trace.Events("op").empty());
  const Releases releases;
  const TensorHandle misaligned = releases.Lend(Iota({3}), 1);
  const TensorHandle x = Iota({3});
  Ok(runtime->Execute("ref.AddInPlace", {misaligned, x}).Await());
  Ok(runtime->Execute("tf.Relu", {x}).Await());
  Fails(runtime->ExecuteSync("ref.Add", {x, Iota({2})}), {"ref.Add"});
  Ok(runtime->Synchronize());

  REQUIRE(trace.Events("op").size() == 3);
  const TraceEvent write = trace.Find("op", "ref.AddInPlace");
  CHECK(write.track == "gangway worker");
  CHECK(write.args.at("kernel") == "fallback");
  CHECK(absl::StrContains(write.args.at("issued_at"), "trace_test.cc:"));
  const std::vector<TraceEvent> copies = trace.Events("copy");
  REQUIRE(copies.size() == 2);  // there and back
  CHECK(copies[0].args.at("reason") == "misaligned");
  for (const TraceEvent& copy : copies) {
    CHECK(write.Contains(copy));
    CHECK(copy.args.at("bytes") == "12");
  }
  CHECK(write.Contains(trace.Events("conversion").at(0)));
  const TraceEvent relu = trace.Find("op", "tf.Relu");
  CHECK(relu.track != write.track);
  CHECK(relu.args.at("kernel") == "native");
  CHECK(trace.Find("op", "ref.Add").args.contains("error"));
}

TEST_CASE("a trace has every op and share, and reaches the file without being asked") {
  constexpr size_t kOps = 600;
  const TraceFile trace;
  auto runtime = MakeRuntime({"reference"}, {.trace_path = trace.path});
  const DenseHostTensor x = Iota({2});
  for (size_t i = 0; i < kOps / 2; ++i) {
    const Values sum = Ok(runtime->ExecuteSync("ref.Sum", {x}));
    Ok(runtime->Get<DenseHostTensor>(*sum[0].As<TensorHandle>()));
    Ok(runtime->Execute("tf.Relu", {x}).Await());
  }
  CHECK(trace.Events("op").size() > kOps / 2);
  runtime.reset();
  CHECK(trace.Events("op").size() == kOps);
  CHECK(trace.Events("conversion").size() == kOps);
}

TEST_CASE("a trace shows each kind of wait for an op") {
  const TraceFile trace;
  const auto runtime = MakeRuntime(
      {}, {.max_pending_ops = 1, .interrupted = [] { return true; }, .trace_path = trace.path});
  Gate gate;
  const TensorHandle one = Host({1}, {1});
  const TensorHandle sum = AddOnes(*runtime, gate.Block(*runtime, one), one, 1);
  const std::jthread opener([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    gate.Open();
  });
  Ok(sum.Await());
  Ok(runtime->Synchronize());
  const TraceEvent held = trace.Find("wait", "back-pressure");
  CHECK(held.end < trace.Find("op", "my.Gate").end);
  CHECK(trace.Find("wait", "wait for a result").track == held.track);
  CHECK(trace.Find("wait", "Synchronize").track == held.track);
}

TEST_CASE("a trace stays valid JSON whatever bytes its names hold") {
  const TraceFile trace;
  auto runtime = MakeRuntime({}, {.trace_path = trace.path});
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  const std::string op = "my.\"\\\n\x01 \xc3\xa9 \xff %s";
  AddStep(*runtime, op, [&](const TensorHandle& /*x*/) { return absl::InternalError(every_byte); });
  std::jthread([&] {
    pthread_setname_np(pthread_self(), "\"\t\xe2\x82");
    runtime->ExecuteSync(op, {Iota({1})}).IgnoreError();
  }).join();
  runtime.reset();
  const TraceEvent event = trace.Find("op", "my.\"\\\n\x01 \xc3\xa9 \xef\xbf\xbd %s");
  CHECK(event.track == "\"\t\xef\xbf\xbd");
  CHECK(event.args.at("error").starts_with(every_byte.substr(0, 128)));
}

TEST_CASE("a trace that cannot be written is refused with the cause") {
  const TraceFile trace;
  Fails(Runtime::Create({.trace_path = trace.path + "/inside"}), {trace.path, "Not a directory"});
  Fails(Runtime::Create({.trace_path = std::filesystem::temp_directory_path()}),
        {"cannot write the trace", "Is a directory"});
  Fails(Runtime::Create({.trace_path = trace.path + '\0'}), {"NUL"});
  auto first = MakeRuntime({}, {.trace_path = trace.path});
  Fails(Runtime::Create({.trace_path = trace.path}), {"another runtime"});
  first.reset();
  Ok(Runtime::Create({.trace_path = trace.path}));
}

TEST_CASE("a trace that runs out of room says so, stays valid, and fails no op") {
  const TraceFile trace;
  const TensorHandle one = Host({1}, {1});
  InChild([&] {
    auto runtime = MakeRuntime({}, {.trace_path = trace.path});
    const rlimit room = {100'000, 100'000};
    Require(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &room) == 0);
    for (int i = 0; i < 1500; ++i) Require(runtime->ExecuteSync("tf.Relu", {one}).ok());
    Require(absl::StrContains(runtime->Synchronize().message(), "File too large"));
  });
  CHECK_FALSE(trace.Events("op").empty());
}

TEST_CASE("a forked child adds nothing to its parent's trace") {
  const TraceFile trace;
  auto runtime = MakeRuntime({}, {.trace_path = trace.path});
  const TensorHandle x = Iota({2});
  Ok(runtime->ExecuteSync("tf.Relu", {x}));
  InChild([&] {
    Require(runtime->ResumeAfterFork().ok());
    for (int i = 0; i < 10; ++i) Require(runtime->ExecuteSync("tf.Mul", {x, x}).ok());
    runtime.reset();
  });
  runtime.reset();
  CHECK(trace.Events("op").size() == 1);
}

}  // namespace
}  // namespace gangway::test
