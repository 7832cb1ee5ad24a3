// The functions of gangway/simulator.h.
#include "call.h"
#include "gangway/simulator.h"

namespace gangway::simulator {
namespace {

// The driver, locked for a scope.
struct Locked {
  Driver* operator->() const { return &driver; }

  Driver& driver = Driver::Get();
  Lock lock{driver.mutex};
};

bool SetHeld(void* handle, bool held) {
  const Locked locked;
  Stream* stream = FindStream(locked.driver, static_cast<CUstream>(handle));
  if (stream != nullptr) locked->scheduler.SetHeld(*stream, held);
  return stream != nullptr;
}

bool Finish(Locked& locked) {
  if (Scheduler::OnWorkerThread()) {
    locked->reports.Add(
        GW_SIM_CALL_FROM_CALLBACK,
        "gw_sim_finish or gw_sim_reset was called by queued work, and would wait for itself.");
    return false;
  }
  // One device's work may be waiting for a held stream of the other.
  locked->scheduler.ReleaseAll();
  for (int device = 0; device < kDeviceCount; ++device)
    locked->scheduler.Drain(locked.lock, device);
  return true;
}

bool IsError(int error) { return error > CUDA_SUCCESS && error <= CUDA_ERROR_UNKNOWN; }

}  // namespace

extern "C" {

size_t gw_sim_report_count() { return Locked()->reports.size(); }

bool gw_sim_take_report(gw_sim_report* report) {
  return report != nullptr && Locked()->reports.Take(*report);
}

void gw_sim_add_report(gw_sim_report_kind kind, const char* message) {
  Locked()->reports.Add(kind, message != nullptr ? message : "");
}

size_t gw_sim_check_leaks() { return Locked()->CheckLeaks(); }

void gw_sim_finish() {
  Locked locked;
  Finish(locked);
}

void gw_sim_reset() {
  Locked locked;
  if (Finish(locked)) locked->Reset();
}

void gw_sim_set_delays(uint64_t seed, uint32_t max_microseconds) {
  Locked()->scheduler.SetDelays(seed, max_microseconds);
}

bool gw_sim_hold_stream(void* stream) { return SetHeld(stream, true); }

bool gw_sim_release_stream(void* stream) { return SetHeld(stream, false); }

bool gw_sim_fail_call(const char* entry_point, uint64_t nth, int error) {
  if (nth > 0 &&
      (!IsError(error) || (entry_point != nullptr && !IsCountedEntryPoint(entry_point)))) {
    return false;
  }
  const Locked locked;
  if (nth == 0) {
    locked->injected.countdown = 0;
  } else {
    locked->injected = {entry_point == nullptr ? "" : entry_point, nth,
                        static_cast<CUresult>(error)};
  }
  return true;
}

const char* gw_sim_failed_call() { return Locked()->injected.hit; }

bool gw_sim_skip_calls(const char* entry_point) {
  if (entry_point != nullptr && !IsCountedEntryPoint(entry_point)) return false;
  Locked()->skipped = entry_point != nullptr ? entry_point : "";
  return true;
}

uint64_t gw_sim_call_count(const char* entry_point) {
  const Locked locked;
  if (entry_point == nullptr) return locked->calls - locked->calls_at_reset;
  const auto found = locked->calls_by_name.find(entry_point);
  return found == locked->calls_by_name.end() ? 0 : found->second;
}

bool gw_sim_cap_memory(int device, size_t bytes) {
  if (!IsDevice(device)) return false;
  Locked()->memory.SetCapacity(device, bytes);
  return true;
}

bool gw_sim_poison_context(int device, int error) {
  if (!IsDevice(device) || !IsError(error)) return false;
  Locked locked;
  locked->scheduler.Quiesce(locked.lock);
  locked->Poison(locked->contexts[device], static_cast<CUresult>(error));
  return true;
}

void gw_sim_offer_peer_access(bool offered) { Locked()->peer_access_offered = offered; }

void gw_sim_set_driver_version(int version) { Driver::Get().version = version; }

bool gw_sim_register_kernel(const char* name, gw_sim_kernel_body body, const size_t* param_sizes,
                            size_t param_count) {
  if (name == nullptr || body == nullptr || (param_sizes == nullptr && param_count > 0))
    return false;
  const Kernel kernel{name, body, {param_sizes, param_sizes + param_count}};
  for (const size_t size : kernel.param_sizes) {
    if (size == 0 || size > kMaxParamSize) return false;
  }
  Locked()->kernels[name] = std::make_shared<Kernel>(kernel);
  return true;
}

}  // extern "C"
}  // namespace gangway::simulator
