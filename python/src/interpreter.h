// Keeps Gangway's threads and the interpreter out of each other's way: waits that release the GIL
// and answer signals, owners that need the GIL, and exit.
#ifndef GANGWAY_PYTHON_SRC_INTERPRETER_H_
#define GANGWAY_PYTHON_SRC_INTERPRETER_H_

#include <nanobind/nanobind.h>

#include <functional>
#include <future>
#include <memory>
#include <new>
#include <utility>

#include "bridge/internal/front_end.h"
#include "gangway/runtime.h"

namespace gangway::python {

namespace nb = nanobind;

// Raises the Python exception for an error, or `type` if that is given.
[[noreturn]] void Raise(const absl::Status& error, PyObject* type = nullptr);

inline void RaiseIfError(const absl::Status& status, PyObject* type = nullptr) {
  if (!status.ok()) Raise(status, type);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result, PyObject* type = nullptr) {
  if (!result.ok()) Raise(result.status(), type);
  return *std::move(result);
}

// Takes a new reference, or raises the exception that is set if that is null.
inline nb::object Checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

// Runs the body of a function that C calls directly. Null is returned with an exception set.
template <typename Function>
PyObject* ForCPython(Function function) noexcept {
  try {
    return function().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Runs `release` with the GIL: now on one of Python's threads, and else soon. A worker must not
// wait for the GIL, whose holder may be waiting for it. Once the interpreter is exiting, it does
// not run.
void ReleaseWithGil(std::function<void()> release);
void RunDueReleases();

// Once the interpreter is finalising, it unwinds a daemon thread that asks for the GIL, which would
// abort in a destructor. This puts that thread to sleep instead.
class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

  static inline int num_threads = 0;  // that have one; guarded by the GIL

 private:
  PyThreadState* const thread_;
};

// Every call into the library goes through this, since a worker that drops a PyTorch tensor can
// need the GIL.
template <typename Function>
auto WithoutGil(Function function) {
  auto result = [&] {
    const ReleasedGil released;
    return function();
  }();
  RunDueReleases();
  return result;
}

// Blocks until `done` is set. Throws if a signal handler raises, as that of Ctrl-C does.
void WaitInterruptibly(const std::future<void>& done);

template <typename T>
absl::StatusOr<T> Await(const Async<T>& value) {
  // Only the library can tell whether an op's callback is waiting for that op.
  if (!value.IsReady() && FrontEnd::InsideOp()) return WithoutGil([&] { return value.Await(); });
  if (!value.IsReady()) {
    std::promise<void> done;
    const std::future<void> future = done.get_future();
    // A continuation holds the value until it has returned, and a tensor that lingered so could
    // stop the caller's next write. So it only sets off a second one, which runs after that.
    Promise<bool> relay;
    relay.async().OnReady([done = std::move(done)](const auto&) mutable { done.set_value(); });
    value.OnReady([relay = std::move(relay)](const auto&) mutable { relay.Set(true); });
    WaitInterruptibly(future);
  }
  return value.Await();
}

// Runs `function`, which may block, on another thread and waits for it interruptibly. It may
// outlive the call, so it must own what it uses.
void RunAside(std::function<void()> function);

// Issues the warnings that kernels have given since the last call. Throws if a filter says so.
void IssueWarnings();

// A runtime whose work Shutdown can end. The last reference may go with or without the GIL.
std::shared_ptr<Runtime> MakeRuntime(RuntimeOptions options);
// Whether any runtime has an op queued or running.
bool HasPendingOps();

// For atexit. Cancels the ops that have not started, which are all pure, and gives those that have
// a moment to finish. Later ops run on the thread that issues them.
void Shutdown();

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_INTERPRETER_H_
