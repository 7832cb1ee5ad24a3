#include "call.h"

#include <atomic>
#include <string_view>
#include <utility>

namespace gangway::simulator {
namespace {

bool IsDefaultStream(CUstream handle) {
  return handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

// Gives a thread a number for its default streams, and retires them when it ends.
uint64_t ThreadNumber() {
  static std::atomic<uint64_t> threads = 0;
  thread_local const uint64_t number = ++threads;
  struct Retirer {
    ~Retirer() {
      Driver& driver = Driver::Get();
      const Lock lock(driver.mutex);
      for (Context& context : driver.contexts) {
        if (auto node = context.default_streams.extract(number)) {
          driver.captures.RemoveWith(*node.mapped());
          driver.scheduler.Retire(*node.mapped());
        }
      }
    }
  };
  thread_local const Retirer retirer;
  return number;
}

}  // namespace

ThreadState& ThisThread() {
  thread_local ThreadState state = {};
  return state;
}

Stream* FindStream(Driver& driver, CUstream handle) {
  if (!IsDefaultStream(handle)) {
    const auto* entry = driver.streams.Find(handle);
    return entry == nullptr ? nullptr : entry->object.get();
  }
  Context* context = ThisThread().current();
  if (context == nullptr || context->references == 0) return nullptr;
  const bool per_thread = handle == CU_STREAM_PER_THREAD ||
                          (handle == nullptr && ThisThread().null_stream_is_per_thread);
  const uint64_t key = per_thread ? ThreadNumber() : 0;
  if (!context->default_streams.contains(key)) {
    const std::string owner = per_thread ? StrCat("thread ", key, "'s") : "the legacy";
    context->default_streams.emplace(
        key, driver.scheduler.CreateStream(
                 StrCat(owner, " default stream of device ", context->device), context->device,
                 per_thread ? Stream::Kind::kBlocking : Stream::Kind::kLegacy));
  }
  return context->default_streams.at(key).get();
}

Call::Call(const char* entry_point)
    : driver(Driver::Get()),
      lock_(driver.mutex),
      number_(++driver.calls),
      name_(StrCat(entry_point, " (call ", number_, ")")) {
  const std::string_view called = entry_point;
  ++driver.calls_by_name[called];
  if (Scheduler::OnWorkerThread()) {
    Fail(CUDA_ERROR_NOT_PERMITTED, GW_SIM_CALL_FROM_CALLBACK,
         "was made by a host function, which must not call CUDA. Hand the work to another thread");
  }
  InjectedFailure& injected = driver.injected;
  const bool counts =
      injected.countdown > 0 && (injected.entry_point.empty() || injected.entry_point == called);
  if (counts && --injected.countdown == 0) {
    injected.hit = entry_point;
    throw Failure{injected.error};
  }
  if (driver.skipped == called) throw Failure{CUDA_SUCCESS};
  Require(driver.initialised || called == "cuInit" || called == "cuDriverGetVersion",
          CUDA_ERROR_NOT_INITIALIZED);
}

Context& Call::GetContext(CUcontext handle) {
  Context* context = driver.FindContext(handle);
  if (context == nullptr) throw Failure{CUDA_ERROR_INVALID_CONTEXT};
  if (context->references > 0) return *context;
  Fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, GW_SIM_WRONG_CONTEXT, "uses the primary context of device ",
       context->device, " after its last release. Retain it for as long as it is used");
}

Context& Call::CurrentContext() {
  if (Context* context = ThisThread().current()) return GetContext(context->handle());
  Fail(CUDA_ERROR_INVALID_CONTEXT, GW_SIM_WRONG_CONTEXT,
       "needs a current context, and this thread has none. Push one first");
}

Stream& Call::GetStream(CUstream handle) {
  if (!IsDefaultStream(handle)) return *driver.streams.Get(handle, name_).object;
  CurrentContext();
  return *FindStream(driver, handle);
}

Context& Call::HealthyContext() {
  Context& context = CurrentContext();
  RequireHealthy(context.device);
  return context;
}

Stream& Call::HealthyStream(CUstream handle) {
  Stream& stream = GetStream(handle);
  RequireHealthy(stream.device);
  return stream;
}

int Call::DeviceAt(const CUmemLocation& location) {
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    Unsupported("names a location that is not a device");
  Require(IsDevice(location.id));
  return location.id;
}

void Call::RequireSameContext(const std::string& thing, int device, const std::string& other,
                              int other_device) {
  if (device == other_device) return;
  Fail(CUDA_ERROR_INVALID_HANDLE, GW_SIM_WRONG_CONTEXT, "needs ", thing, " and ", other,
       " to match, but they belong to devices ", device, " and ", other_device);
}

OperationPtr Call::Enqueue(Stream& stream, Task task, const std::string& prefix) {
  const std::shared_ptr<Capture> capture = driver.captures.Of(stream);
  if (!capture) {
    RequireNotCapturing(stream);
    return driver.scheduler.Enqueue(stream, prefix + name_, number_, std::move(task));
  }
  Require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  capture->graph->nodes.push_back({prefix + name_, std::move(task)});
  capture->streams[&stream].Include(stream.slot, capture->graph->nodes.size());
  return nullptr;
}

void Call::Wait(const Clock& clock, int device) {
  RequireSafe();
  Scheduler& scheduler = driver.scheduler;
  const std::shared_ptr<const CUresult> error = driver.contexts[device].error_for_waits;
  // After an error, only a host function that had already started is worth waiting for.
  scheduler.WaitUntil(lock_, [&] {
    return scheduler.HasRun(clock) || (*error != CUDA_SUCCESS && scheduler.IsIdle(device));
  });
  Require(*error == CUDA_SUCCESS, *error);
  scheduler.Observe(clock);
  for (const auto& [number, pool] : driver.pools.entries())
    pool.object->Trim(pool.object->threshold);
}

CUresult Call::Query(const Clock& clock, int device) {
  RequireSafe();
  RequireHealthy(device);
  if (!driver.scheduler.HasRun(clock)) return CUDA_ERROR_NOT_READY;
  driver.scheduler.Observe(clock);
  return CUDA_SUCCESS;
}

}  // namespace gangway::simulator
