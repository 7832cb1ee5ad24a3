// Leaving the process with ops pending.
#include <chrono>
#include <cstdlib>
#include <thread>

#include "child.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

// Calls `exit`, and ends the process with 0 if `holds` does when the globals start to go.
[[noreturn]] void ExitAndCheck(bool (*holds)()) {
  static bool (*check)() = nullptr;
  check = holds;
  Require(std::atexit([] { _exit(check() ? 0 : 1); }) == 0);
  std::exit(1);  // NOLINT(concurrency-mt-unsafe)
}

// ThreadSanitizer ends a child that starts a thread, if the parent had any.
#if !defined(__SANITIZE_THREAD__)
TEST_CASE("exit lets the runnable ops finish before it destroys any global") {
  InChild([] {
    static std::atomic<int> finished = 0;
    const auto slow = [](KernelCall& call) -> absl::StatusOr<Values> {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      ++finished;
      return Values{call.args()[0]};
    };
    const auto runtime = MakeRuntime({});
    Require(runtime->AddKernel("my.Slow", slow).ok());
    TensorHandle x = Iota({1 << 16});
    for (int i = 0; i < 4; ++i) x = runtime->Execute("my.Slow", {x})[0];
    ExitAndCheck([] { return finished == 4; });
  });
}

TEST_CASE("exit finishes the writes that can run and reports the rest, whoever made the runtime") {
  InChild([] {
    static std::atomic<int> reported = 0;
    static const DenseHostTensor x = Host({1}, {1});
    static std::unique_ptr<Runtime> runtime;
    std::thread([] {
      runtime = MakeRuntime({"reference"}, {.work_queue = std::make_shared<ManualQueue>(),
                                            .on_error = [](const absl::Status&) { ++reported; }});
    }).join();
    const Promise<DenseHostTensor> unset;
    const TensorHandle handle = x;
    for (int i = 0; i < 3; ++i) (void)runtime->Execute("ref.AddInPlace", {handle, handle});
    (void)runtime->Execute("ref.AddInPlace", {handle, unset.async()});
    ExitAndCheck([] { return *static_cast<const float*>(x.data()) == 8 && reported == 1; });
  });
}
#endif

TEST_CASE("exit does not wait for ops that only the exiting thread could bring about") {
  InChild([] {
    const auto runtime =
        MakeRuntime({"reference"}, {.work_queue = std::make_shared<ManualQueue>()});
    const Promise<DenseHostTensor> unset;
    static const Results blocked = runtime->Execute("ref.Sum", {unset.async()});
    static const Results queued = runtime->Execute("ref.Sum", {Iota({1 << 16})});
    ExitAndCheck([] { return !blocked.values().IsReady() && !queued.values().IsReady(); });
  });
}

// The process's status is the result, so this runs in one of its own.
TEST_CASE("a program may return from main with TensorFlow's ops pending", "[.exit]") {
  static const auto runtime = MakeRuntime({"tensorflow"});
  TensorHandle x = Iota({1024, 1024});
  for (int i = 0; i < 40; ++i) x = runtime->Execute("tf.MatMul", {x, x})[0];
  CHECK_FALSE(x.IsReady());
}

}  // namespace
}  // namespace gangway::test
