// One driver call in progress: its bookkeeping, and the steps that entry points share.
//
// An entry point passes its body to `Enter`, and fails by throwing a Failure before it has changed
// anything. So each reads as its successful path.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CALL_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CALL_H_

#include <cuda.h>

#include <cstring>
#include <exception>
#include <string>
#include <string_view>
#include <type_traits>

#include "driver.h"

namespace gangway::simulator {

// Trivially destructible, so that it still works while a thread or the process exits.
struct ThreadState {
  static constexpr int kMaxDepth = 256;

  Context* current() const { return depth == 0 ? nullptr : stack[depth - 1]; }

  Context* stack[kMaxDepth];
  int depth;
  bool null_stream_is_per_thread;  // during a call through a per-thread entry point
  CUstreamCaptureMode capture_mode;
};

ThreadState& ThisThread();

// Whether `name`, without a version suffix, is an entry point whose calls are counted.
bool IsCountedEntryPoint(std::string_view name);

// The stream that `handle` means on this thread, or null. Reports nothing.
Stream* FindStream(Driver& driver, CUstream handle);

class Call {
 public:
  // Takes the lock, counts the call, and fails it if it is forbidden or was chosen to fail.
  // `entry_point` must never be freed.
  explicit Call(const char* entry_point);

  uint64_t number() const { return number_; }
  const std::string& name() const { return name_; }  // "cuMemFree (call 9)"
  Lock& lock() { return lock_; }

  // These find a live object or fail the call. The first three accept a poisoned context.
  Context& GetContext(CUcontext handle);
  Context& CurrentContext();
  Stream& GetStream(CUstream handle);
  Context& HealthyContext();
  Stream& HealthyStream(CUstream handle);

  int DeviceAt(const CUmemLocation& location);

  // The sticky error of the device's context, if any.
  CUresult Health(int device) const { return driver.contexts[device].error; }
  void RequireHealthy(int device) const { Require(Health(device) == CUDA_SUCCESS, Health(device)); }

  // Fails the call unless `thing`, of `device`, is in the same context as `other`.
  void RequireSameContext(const std::string& thing, int device, const std::string& other,
                          int other_device);

  // These fail the call, with a report that starts with its name and goes on with `what`.
  template <typename... Parts>
  [[noreturn]] void Fail(CUresult error, gw_sim_report_kind kind, const Parts&... what) {
    driver.reports.Fail(error, kind, StrCat(name_, " ", what..., "."));
  }
  template <typename... Parts>
  [[noreturn]] void Unsupported(const Parts&... what) {
    Fail(CUDA_ERROR_NOT_SUPPORTED, GW_SIM_UNSUPPORTED, what...);
  }

  // For a call that allocates, frees, queries or waits, which a capture elsewhere may forbid.
  void RequireSafe() { driver.captures.RequireSafe(name_, ThisThread().capture_mode); }
  // For work on `stream` that cannot go into a graph.
  void RequireNotCapturing(const Stream& stream) {
    driver.captures.RequireNotCapturing(name_, stream);
  }

  // Gives null if the stream is capturing. `prefix` goes before the call's name in reports.
  OperationPtr Enqueue(Stream& stream, Task task, const std::string& prefix = "");
  OperationPtr HostOperation() const { return driver.scheduler.HostOperation(name_, number_); }

  // Blocks until `clock` has run, or fails with the error of `device`. Gives up the lock meanwhile,
  // so references to streams and contexts' members may be stale afterwards.
  void Wait(const Clock& clock, int device);
  void Wait(const Stream& stream) { Wait(driver.scheduler.Frontier(stream), stream.device); }

  // Like `Wait`, but returns CUDA_ERROR_NOT_READY rather than block.
  CUresult Query(const Clock& clock, int device);

  Driver& driver;

 private:
  Lock lock_;
  uint64_t number_;
  std::string name_;
};

// Runs `body(call)`, which returns a CUresult or nothing. The call has the name of the function
// that `body` is written in, less any version suffix.
template <typename Body>
CUresult Enter(const Body& body, const char* function = __builtin_FUNCTION()) noexcept {
  try {
    static const auto* const entry_point = new std::string(function, std::strcspn(function, "_"));
    Call call(entry_point->c_str());
    if constexpr (std::is_void_v<decltype(body(call))>) {
      body(call);
      return CUDA_SUCCESS;
    } else {
      return body(call);
    }
  } catch (const Failure& failure) {
    return failure.error;
  } catch (const std::exception&) {  // the host has run out of memory or threads
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

// The place for a call's result. Fails the call if it is null.
template <typename T>
T& Out(T* pointer) {
  if (pointer == nullptr) throw Failure{CUDA_ERROR_INVALID_VALUE};
  return *pointer;
}

// Enter, for a `body` that makes something and returns it. With no place for that, it is not run.
template <typename T, typename Body>
CUresult Make(T* result, const Body& body, const char* function = __builtin_FUNCTION()) noexcept {
  const auto make = [&](Call& call) {
    T& place = Out(result);
    place = body(call);
  };
  return Enter(make, function);
}

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_CALL_H_
