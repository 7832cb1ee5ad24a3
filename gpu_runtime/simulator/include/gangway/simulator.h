// Controls for libgangway_simulator.so, a stand-in for the CUDA driver that checks its caller.
//
// The library exports the driver's entry points and simulates two devices. This header is what a
// test needs besides: the checker's reports, control over timing, injected failures, and host
// bodies for kernels. It is C99 and does not need cuda.h. Every function is thread-safe, and none
// counts as a driver call.
#ifndef GANGWAY_SIMULATOR_H_
#define GANGWAY_SIMULATOR_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GW_SIM_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// ---- Reports ------------------------------------------------------------------------------------

typedef enum gw_sim_report_kind {
  GW_SIM_RACE,                // two unordered accesses to the same bytes, at least one a write
  GW_SIM_EARLY_FREE,          // a free that is not ordered after an access
  GW_SIM_USE_AFTER_FREE,      // an access, or use of a handle, issued after its free
  GW_SIM_USE_BEFORE_ALLOC,    // an access that is not ordered after a stream-ordered allocation
  GW_SIM_DOUBLE_FREE,         // a second free, destroy or release
  GW_SIM_INVALID_FREE,        // a free of what that call cannot free
  GW_SIM_OUT_OF_BOUNDS,       // an access that no one allocation contains
  GW_SIM_MISALIGNED,          // a kernel's access off its type's alignment
  GW_SIM_LEAK,                // see gw_sim_check_leaks
  GW_SIM_WRONG_CONTEXT,       // no current context, or a handle of another one
  GW_SIM_WRONG_DEVICE,        // a kernel's access to memory that its device has not mapped
  GW_SIM_CALL_FROM_CALLBACK,  // a driver call from a host function
  GW_SIM_UNSUPPORTED,         // a kernel with no body, or a feature that is not simulated
  GW_SIM_BROKEN_CAPTURE       // a call that invalidates a stream capture
} gw_sim_report_kind;

typedef struct gw_sim_report {
  gw_sim_report_kind kind;
  char message[1024];  // names the operations, their streams and the buffer
} gw_sim_report;

// How many reports wait to be taken. Queued work is checked as it runs, so wait for it first.
GW_SIM_API size_t gw_sim_report_count(void);

// Moves the oldest report to `report`. Returns false if there is none.
GW_SIM_API bool gw_sim_take_report(gw_sim_report* report);

// Adds a report, for a layer on top of the simulator.
GW_SIM_API void gw_sim_add_report(gw_sim_report_kind kind, const char* message);

// Adds a GW_SIM_LEAK report for each allocation, stream, event, module, pool and referenced primary
// context that was made since the last reset and is still live. Returns how many it found.
GW_SIM_API size_t gw_sim_check_leaks(void);

// Releases held streams and waits for all queued work.
GW_SIM_API void gw_sim_finish(void);

// Calls gw_sim_finish. Then clears reports, counters, the pending failure, skipping, caps and
// poison, and restores the default delays, peer access and version. Live objects stay valid, but no
// longer count as leaks.
GW_SIM_API void gw_sim_reset(void);

// ---- Timing -------------------------------------------------------------------------------------

// Each queued operation waits up to `max_microseconds` before it runs. 0 turns delays off.
GW_SIM_API void gw_sim_set_delays(uint64_t seed, uint32_t max_microseconds);

// A held stream (a CUstream) starts no operation until it is released. A default stream's handle
// refers to the current context. Both return false if there is no such stream.
GW_SIM_API bool gw_sim_hold_stream(void* stream);
GW_SIM_API bool gw_sim_release_stream(void* stream);

// ---- Failures -----------------------------------------------------------------------------------

// Entry points are named without a version suffix: "cuMemAlloc". cuGetProcAddress, cuGetErrorName
// and cuGetErrorString are never counted or failed.

// Makes the `nth` call from now (1 is the next) return `error`, a CUresult, and do nothing else.
// Counts calls to `entry_point`, or all calls if it is null. Fires once, and replaces any earlier
// request; an `nth` of 0 only cancels. Returns false for an unknown entry point or error.
GW_SIM_API bool gw_sim_fail_call(const char* entry_point, uint64_t nth, int error);

// The entry point that the last gw_sim_fail_call hit (a static string), or null if it has not.
GW_SIM_API const char* gw_sim_failed_call(void);

// From now on, calls to `entry_point` succeed and do nothing: as if the program had left them out.
// Replaces any earlier request, and null only cancels. Returns false for an unknown entry point.
GW_SIM_API bool gw_sim_skip_calls(const char* entry_point);

// Calls to `entry_point` since the last reset, or to all entry points if it is null.
GW_SIM_API uint64_t gw_sim_call_count(const char* entry_point);

// Sets the device's total memory; past it, allocations fail with CUDA_ERROR_OUT_OF_MEMORY.
// Returns false if there is no such device.
GW_SIM_API bool gw_sim_cap_memory(int device, size_t bytes);

// Gives the device's context the sticky `error`, a CUresult, as a faulting kernel would. Queued
// work is dropped, host functions never run, and waits and later calls return `error`. Frees and
// destroys return it too, but take effect. The other device gets the error too if it was waiting
// for the dropped work. A reset, or the context's last release, clears it.
// Returns false if there is no such device or `error` is 0.
GW_SIM_API bool gw_sim_poison_context(int device, int error);

// Whether the two devices offer peer access to each other. They do by default.
GW_SIM_API void gw_sim_offer_peer_access(bool offered);

// Plays a driver for an older CUDA, such as 12020 for 12.2. That has no later entry point, and
// refuses module images that are too new for it.
GW_SIM_API void gw_sim_set_driver_version(int version);

// ---- Kernels ------------------------------------------------------------------------------------

typedef enum gw_sim_access { GW_SIM_READ, GW_SIM_WRITE } gw_sim_access;

// One thread of a launch. Valid until its body returns.
typedef struct gw_sim_thread {
  int64_t index;  // this thread's number in the whole grid
  int64_t count;  // the number of threads in the grid

  // Checks an access to the `size` bytes at `address`, which must be a multiple of `alignment`, and
  // returns where the body may make it. A write may also read. Returns null after reporting a
  // fault: the body must then return, and the context is poisoned, as on hardware.
  void* (*access)(const struct gw_sim_thread* thread, const void* address, size_t size,
                  size_t alignment, gw_sim_access mode);
} gw_sim_thread;

// Runs one thread. `params[i]` points to a copy of the kernel's parameter i, made at the launch.
// Threads run one after another, and so do kernels: a body must not wait for anything, nor call the
// driver or the functions in this header.
typedef void (*gw_sim_kernel_body)(const gw_sim_thread* thread, const void* const* params);

// Makes cuModuleGetFunction find `name` in any module, for the rest of the process. Replaces an
// earlier body of that name in modules loaded later. Returns false if an argument is null, or a
// size is 0 or more than a launch can pass.
//
// cuGetProcAddress finds this function too, and a real driver's does not. So a plugin can offer
// its bodies without linking the simulator.
GW_SIM_API bool gw_sim_register_kernel(const char* name, gw_sim_kernel_body body,
                                       const size_t* param_sizes, size_t param_count);
typedef bool (*gw_sim_register_kernel_fn)(const char* name, gw_sim_kernel_body body,
                                          const size_t* param_sizes, size_t param_count);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_SIMULATOR_H_
