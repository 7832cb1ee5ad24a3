#include "interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "remedies.h"

namespace gangway::python {
namespace {

constexpr std::chrono::milliseconds kSignalInterval(20);
constexpr std::chrono::seconds kExitGrace(2);
// A worker is busy for a moment after its result has been seen.
constexpr std::chrono::milliseconds kWorkerGrace(100);

// Runs work on a thread pool, and knows how much of it is unfinished.
class CountingQueue final : public WorkQueue {
 public:
  explicit CountingQueue(int num_threads) : pool_(MakeThreadPool(num_threads)) {}

  void Submit(Work work) override {
    if (mode == Mode::kInline) return std::move(work)();
    ++unfinished;
    pool_->Submit([this, work = std::move(work)]() mutable {
      if (mode == Mode::kPool) std::move(work)();
      work = nullptr;
      --unfinished;
    });
  }

  enum class Mode : uint8_t { kPool, kDrop, kInline };
  std::atomic<Mode> mode = Mode::kPool;
  std::atomic<int64_t> unfinished = 0;

 private:
  const std::shared_ptr<WorkQueue> pool_;
};

// Never destroyed: threads may use it while the process exits.
struct Process {
  static Process& Get() {
    static auto* const process = new Process;
    return *process;
  }

  // Gives the workers that long to finish, and says whether they have.
  bool WaitUntilIdle(std::chrono::milliseconds patience) const {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (ops->unfinished != 0 || waits.unfinished != 0) {
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }

  // A child has none of the other threads. Its runtimes go on if none of those was inside one.
  void EnterChild() {
    const bool quiet = std::exchange(ReleasedGil::num_threads, 0) == 0 && WaitUntilIdle({});
    RunInline();
    if (!quiet) return runtimes.clear();
    std::erase_if(runtimes, [](const std::weak_ptr<Runtime>& known) {
      const std::shared_ptr<Runtime> runtime = known.lock();
      return !runtime || !runtime->ResumeAfterFork().ok();
    });
  }

  void RunInline() {
    for (CountingQueue* queue : {ops.get(), &waits}) {
      queue->mode = CountingQueue::Mode::kInline;
      queue->unfinished = 0;
    }
    threadless = true;
  }

  const std::shared_ptr<CountingQueue> ops = std::make_shared<CountingQueue>(0);
  CountingQueue waits{256};
  std::atomic<bool> threadless = false;
  std::atomic<int> closing_traces = 0;  // of runtimes that have been dropped

  std::mutex mutex;
  bool exiting = false;
  std::vector<std::function<void()>> releases;
  std::atomic<bool> has_releases = false;
  std::vector<std::string> warnings;
  std::atomic<bool> has_warnings = false;

  std::vector<std::weak_ptr<Runtime>> runtimes;  // guarded by the GIL
};

void QueueWarning(std::string_view message) {
  constexpr size_t kMost = 100;
  Process& process = Process::Get();
  const std::lock_guard lock(process.mutex);
  if (process.warnings.size() < kMost && std::ranges::count(process.warnings, message) == 0)
    process.warnings.emplace_back(message);
  process.has_warnings = true;
}

nb::object Decode(std::string_view text) {
  return Checked(PyUnicode_DecodeUTF8(std::string(text).c_str(),
                                      static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

PyObject* ExceptionFor(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kFailedPrecondition:
      return IsAboutSharing(internal::MessageOf(error)) ? PyExc_BufferError : PyExc_RuntimeError;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kOutOfRange:
      return PyExc_ValueError;
    case absl::StatusCode::kUnimplemented:
      return PyExc_NotImplementedError;
    case absl::StatusCode::kResourceExhausted:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

// For a runtime whose user will not call it again.
void Finish(Runtime& runtime) {
  if (const absl::Status status = runtime.Synchronize(); !status.ok())
    internal::PrintBackgroundError(status);
}

// Inlined into a destructor, this would terminate before it could clean up.
[[gnu::noinline]] void SleepIfUnwound(absl::FunctionRef<void()> take_gil) {
  absl::Cleanup sleep = [] {
    while (true) pause();
  };
  take_gil();
  std::move(sleep).Cancel();
}

// Runs signal handlers for a thread that back-pressure holds. What one raises is raised when the
// call waits for its op, or else as it returns.
bool InterruptedBySignal() {
  if (Py_IsInitialized() == 0) return true;  // the interpreter's exit has done its own waiting
  if (PyGILState_GetThisThreadState() == nullptr) return false;
  bool interrupted = false;
  SleepIfUnwound([&] {
    const nb::gil_scoped_acquire gil;
    interrupted = PyErr_CheckSignals() != 0;
    if (!interrupted) return;
    const auto raise = [](void* error) {
      std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(error))->restore();
      return -1;
    };
    auto* error = new nb::python_error;
    if (Py_AddPendingCall(raise, error) == 0) return;
    delete error;
    PyErr_SetInterrupt();
  });
  return interrupted;
}

}  // namespace

ReleasedGil::ReleasedGil() : thread_((++num_threads, PyEval_SaveThread())) {}

ReleasedGil::~ReleasedGil() {
  SleepIfUnwound([this] { PyEval_RestoreThread(thread_); });
  --num_threads;
}

void Raise(const absl::Status& error, PyObject* type) {
  const std::string message = InPythonTerms(internal::MessageOf(error));
  PyErr_SetObject(type != nullptr ? type : ExceptionFor(error), Decode(message).ptr());
  throw nb::python_error();
}

void IssueWarnings() {
  Process& process = Process::Get();
  if (!process.has_warnings) return;
  std::unique_lock lock(process.mutex);
  const std::vector<std::string> warnings = std::exchange(process.warnings, {});
  process.has_warnings = false;
  lock.unlock();
  const nb::object warn = nb::module_::import_("gangway._hooks").attr("warn_caller");
  for (const std::string& warning : warnings) warn(Decode(warning));
}

void ReleaseWithGil(std::function<void()> release) {
  Process& process = Process::Get();
  bool in_python = false;
  {
    const std::lock_guard lock(process.mutex);
    if (process.exiting) return;
    in_python = PyGILState_GetThisThreadState() != nullptr;
    process.releases.push_back(std::move(release));
    if (!process.has_releases.exchange(true) && !in_python) {
      // If the interpreter has no room for the call, the next call into Gangway does its work.
      Py_AddPendingCall([](void*) { return RunDueReleases(), 0; }, nullptr);
    }
  }
  if (!in_python) return;
  SleepIfUnwound([] {
    const nb::gil_scoped_acquire gil;
    RunDueReleases();
  });
}

void RunDueReleases() {
  // One release can cause the next, along a chain of round trips of any length.
  thread_local bool running = false;
  Process& process = Process::Get();
  if (!process.has_releases || std::exchange(running, true)) return;
  const nb::error_scope pending_exception;
  while (process.has_releases) {
    std::vector<std::function<void()>> due;
    {
      const std::lock_guard lock(process.mutex);
      due.swap(process.releases);
      process.has_releases = false;
    }
    for (const std::function<void()>& release : due) release();
  }
  running = false;
}

void WaitInterruptibly(const std::future<void>& done) {
  while (WithoutGil([&] { return done.wait_for(kSignalInterval); }) != std::future_status::ready) {
    if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) throw nb::python_error();
  }
}

void RunAside(std::function<void()> function) {
  std::promise<void> done;
  const std::future<void> future = done.get_future();
  WithoutGil([&] {
    Process::Get().waits.Submit([function = std::move(function), done = std::move(done)]() mutable {
      std::exchange(function, nullptr)();
      done.set_value();
    });
    return true;
  });
  WaitInterruptibly(future);
}

std::shared_ptr<Runtime> MakeRuntime(RuntimeOptions options) {
  Process& process = Process::Get();
  options.work_queue = process.ops;
  options.interrupted = InterruptedBySignal;
  options.on_warning = QueueWarning;
  // A runtime that has just been dropped may not have closed the same file yet.
  const bool traces = !options.trace_path.empty();
  while (traces && !process.threadless && process.closing_traces != 0) {
    WithoutGil([] { return std::this_thread::sleep_for(std::chrono::milliseconds(1)), true; });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  // Its pending ops may write tensors that outlive it, so they finish first, on another thread.
  const auto destroy = [traces](Runtime* dropped) {
    if (Process::Get().threadless) return;
    Process::Get().closing_traces += traces ? 1 : 0;
    Process::Get().waits.Submit([traces, owned = std::unique_ptr<Runtime>(dropped)]() mutable {
      Finish(*owned);
      owned.reset();
      Process::Get().closing_traces -= traces ? 1 : 0;
    });
  };
  std::shared_ptr<Runtime> runtime(Unwrap(Runtime::Create(std::move(options))).release(), destroy);
  // Only now, so that the child's handler runs after the library's own.
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork([] { Process::Get().WaitUntilIdle(kWorkerGrace); }, nullptr,
                     [] { Process::Get().EnterChild(); });
  std::erase_if(process.runtimes, [](const auto& known) { return known.expired(); });
  process.runtimes.push_back(runtime);
  return runtime;
}

bool HasPendingOps() { return Process::Get().ops->unfinished != 0; }

void Shutdown() {
  Process& process = Process::Get();
  if (!process.threadless) {
    process.ops->mode = CountingQueue::Mode::kDrop;
    for (const std::weak_ptr<Runtime>& known : process.runtimes) {
      if (const std::shared_ptr<Runtime> runtime = known.lock())
        process.waits.Submit([runtime] { Finish(*runtime); });
    }
    if (!WithoutGil([&] { return process.WaitUntilIdle(kExitGrace); })) {
      // Nothing can stop an op, and the frameworks' static destructors would crash it. This handler
      // is newer than they are, so it runs first.
      on_exit([](int status, void*) { std::fflush(nullptr), _exit(status); }, nullptr);
    }
    process.RunInline();
  }
  const std::lock_guard lock(process.mutex);
  process.exiting = true;
}

}  // namespace gangway::python
