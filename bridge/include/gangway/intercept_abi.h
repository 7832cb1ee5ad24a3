// The C interface between Gangway and a front end, which sends a framework's own calls through a
// runtime. A front end is compiled on the user's machine, so it can see none of Gangway's C++.
//
// Unlike a plugin, a front end works only with the release that it comes with. Handles are those of
// the framework's plugin, and all are borrowed unless their comment says otherwise.
#ifndef GANGWAY_INTERCEPT_ABI_H_
#define GANGWAY_INTERCEPT_ABI_H_

#include "gangway/plugin_abi.h"

#ifdef __cplusplus
extern "C" {
#endif

// An op that `bind` has looked up. Valid until its interceptor is destroyed.
typedef struct gw_intercepted_op gw_intercepted_op;
// The memory that one call has allocated from the framework.
typedef struct gw_call_memory gw_call_memory;

// What a front end does for Gangway, whichever call is running.
typedef struct gw_front_end {
  // Shares a built-in kernel's loop among the framework's threads. Ranges start at whole grains.
  void (*loop)(int64_t count, int64_t grain,
               void (*body)(int64_t begin, int64_t end, void* context), void* context);
  // This thread's current stream on a GPU: the CUstream, and the framework's own number for it.
  gw_code (*current_stream)(int32_t gpu, void** stream, int64_t* number, gw_error* error);
  // Allocates for the stream with that number, or if that is null for the current one. The caller
  // takes `storage`, a tensor with no elements that keeps `data` alive.
  gw_code (*allocate)(int32_t gpu, const int64_t* stream, size_t size, void** data,
                      gw_handle** storage, gw_error* error);
} gw_front_end;

// One call that the framework's user has made.
typedef struct gw_interception {
  const gw_intercepted_op* op;
  // Runs the framework's own kernel on its own arguments. That takes the place of the plugin.
  gw_code (*original)(struct gw_interception* self, gw_error* error);
  // Nonzero if its tensors are so small that timing every call would slow it.
  int tiny;

  // Null to pass over any native kernel, and the rest is then not read. Otherwise it is given such
  // a kernel's results. `memory` is null on the host.
  gw_code (*results)(struct gw_interception* self, const gw_value* values, size_t count,
                     gw_call_memory* memory, gw_error* error);
  // As in gw_call. Only a tensor's handle is read.
  const gw_value* args;
  const char* const* names;
  size_t num_args;
  const DLDevice* tensor_devices;  // one for each tensor among them, counting through lists
  uint64_t known_results;          // a bit for each result that it has already, and gets as none
  // On a GPU it runs on the current stream, and in the framework's memory.
  DLDevice device;
} gw_interception;

// A runtime, as a front end sees it. It must outlive every call but `destroy`. All are thread-safe.
typedef struct gw_interceptor {
  // Set by the front end, before it calls `run`.
  const gw_front_end* front_end;

  void (*destroy)(struct gw_interceptor* self);
  gw_code (*bind)(struct gw_interceptor* self, const char* name, const gw_intercepted_op** op,
                  gw_error* error);
  // Zero if no handler of the op would look at a call's arguments.
  int (*needs_arguments)(const gw_intercepted_op* op);
  // Runs the op on this thread, at once.
  gw_code (*run)(struct gw_interceptor* self, gw_interception* call, gw_error* error);
  // Calls `write`, and takes the copies that it makes of copy-on-write memory for this runtime's.
  void (*run_as_writer)(struct gw_interceptor* self, void (*write)(void* context), void* context);
  // The `storage` that `allocate` gave with `data`, or null.
  gw_handle* (*storage_at)(gw_call_memory* memory, const void* data);
} gw_interceptor;

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_INTERCEPT_ABI_H_
