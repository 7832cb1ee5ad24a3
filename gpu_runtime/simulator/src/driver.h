// All of the simulated driver's state, and the life of its primary contexts.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_DRIVER_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_DRIVER_H_

#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "allocations.h"
#include "captures.h"
#include "handles.h"
#include "kernels.h"
#include "reports.h"
#include "scheduler.h"

namespace gangway::simulator {

inline constexpr int kDriverVersion = 13000;

inline bool IsDevice(int device) { return device >= 0 && device < kDeviceCount; }

// A device's primary context. There are no others.
struct Context {
  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }

  int device = 0;
  int references = 0;
  int inherited_references = 0;  // taken before the last reset, so not leaks

  CUresult error = CUDA_SUCCESS;  // sticky
  // The same error, kept for the waits that were in progress, even if it is cleared before they
  // wake.
  std::shared_ptr<CUresult> error_for_waits = std::make_shared<CUresult>(CUDA_SUCCESS);

  Grants peers = {};  // which devices may access its memory, pools aside
  // Made on first use. The key is 0 for the legacy stream, else a thread's number.
  std::map<uint64_t, std::shared_ptr<Stream>> default_streams;
  CUmemoryPool default_pool = nullptr;
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;

  bool timed = false;
  Clock clock;                 // what its last record captured
  std::shared_ptr<Time> time;  // when that record ran; null if it is untimed or never recorded
  // If its last record was captured. `clock` then holds nodes of that capture.
  std::shared_ptr<Capture> capture;
};

struct Module {
  std::map<std::string, CUfunction> functions;
};

// What cuMemCreate makes. Its bytes are those of the range that it is mapped to.
struct PhysicalMemory {
  size_t size;
  std::shared_ptr<void> charge;  // against its device's capacity
};

struct InjectedFailure {
  std::string entry_point;  // empty for any
  uint64_t countdown = 0;   // 0 when none is pending
  CUresult error = CUDA_SUCCESS;
  const char* hit = nullptr;
};

struct Driver {
  // Never destroyed, so that threads and static destructors can use it while the process exits.
  static Driver& Get();

  Driver();

  // Null if `handle` is no context, live or released.
  Context* FindContext(CUcontext handle);

  // Whether work that `call` queued on `device` can address the allocation.
  bool CanAccess(int device, const Allocation& allocation, uint64_t call) const;

  // No device work may be running, but for the kernel that calls this.
  void Poison(Context& context, CUresult error);
  static void ClearPoison(Context& context);

  // After its last release: finishes the context's work and destroys all that it owns.
  void Destroy(Context& context, Lock& lock, const std::string& caller, uint64_t call);

  // Reports and counts what was made since the last reset and never given back.
  size_t CheckLeaks();
  // No work may be queued.
  void Reset();

  std::mutex mutex;  // guards everything here
  Reports reports;
  Scheduler scheduler{mutex};
  Memory memory{reports, scheduler};
  Captures captures{reports};
  std::array<Context, kDeviceCount> contexts;
  KernelMap kernels = BuiltInKernels();

  HandleTable<CUstream, Stream> streams{"stream", 3, reports};
  HandleTable<CUevent, Event> events{"event", 4, reports};
  HandleTable<CUmodule, Module> modules{"module", 5, reports};
  HandleTable<CUfunction, const Kernel> functions{"function", 6, reports};
  HandleTable<CUmemoryPool, Pool> pools{"memory pool", 7, reports};
  HandleTable<CUgraph, Graph> graphs{"graph", 8, reports};
  HandleTable<CUgraphExec, Graph> executables{"executable graph", 9, reports};
  HandleTable<void*, PhysicalMemory> physical{"physical memory", 10, reports};

  std::atomic<int> version = kDriverVersion;  // read without the mutex
  bool initialised = false;
  bool peer_access_offered = true;
  uint64_t calls = 0;  // ever
  uint64_t calls_at_reset = 0;
  std::map<std::string_view, uint64_t> calls_by_name;  // since the last reset
  InjectedFailure injected;
  std::string skipped;  // the entry point whose calls do nothing

 private:
  // What dies with the device's context. Pools and their memory belong to the device instead.
  std::vector<std::string> ListOwned(int device) const;

  std::vector<std::string> abandoned_;  // what contexts still owned when they were destroyed
};

}  // namespace gangway::simulator

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_SRC_DRIVER_H_
