// The C interface between Gangway and a front end, which sends a framework's own calls through a
// runtime. A front end is part of its framework's plugin, so it can see none of Gangway's C++.
//
// Unlike the rest of a plugin, it works only with the release that it comes with. Handles are the
// plugin's, and all are borrowed unless their comment says otherwise.
#ifndef GANGWAY_INTERCEPT_ABI_H_
#define GANGWAY_INTERCEPT_ABI_H_

#include "gangway/plugin_abi.h"

#ifdef __cplusplus
extern "C" {
#endif

// Changes whenever this file does.
#define GW_INTERCEPT_ABI_VERSION 2

// An op that `bind` has looked up. Valid as long as its interceptor.
typedef struct gw_intercepted_op gw_intercepted_op;
// The memory that one call has allocated from the framework.
typedef struct gw_call_memory gw_call_memory;
// What a front end keeps for one interceptor.
typedef struct gw_front_end_state gw_front_end_state;

// Some of the framework's values.
typedef struct gw_shown_values {
  // As in gw_call. Only a tensor's handle is read.
  const gw_value* values;
  const char* const* names;
  size_t size;
  // For each tensor among them, counting through lists: its device, and if it is dense its dtype,
  // shape and strides.
  const DLTensor* tensors;
} gw_shown_values;

// One call that the framework's user has made.
typedef struct gw_interception {
  const gw_intercepted_op* op;
  // Runs the framework's own kernel on its own arguments. That takes the place of the plugin.
  gw_code (*original)(struct gw_interception* self, gw_error* error);
  // Shows its arguments, or once `original` has run its results, until it is called again.
  gw_code (*show)(struct gw_interception* self, gw_shown_values* shown, gw_error* error);
  // Equal for calls with one signature.
  uint64_t signature_hash;
  // Nonzero if its tensors are so small that timing every call would slow it.
  int tiny;

  // Null to pass over any native kernel, and the rest is then not read. Otherwise it is given such
  // a kernel's results. `memory` is null on the host. `wrappers` is nonzero if every handle among
  // them has just been made.
  gw_code (*results)(struct gw_interception* self, const gw_value* values, size_t count,
                     gw_call_memory* memory, int wrappers, gw_error* error);
  gw_shown_values args;
  uint64_t known_results;  // a bit for each result that it has already, and gets as none
  // On a GPU it runs on the current stream, and in the framework's memory. For an added device it
  // is always set.
  DLDevice device;
} gw_interception;

// A runtime, as a front end sees it. All are thread-safe.
typedef struct gw_interceptor {
  gw_code (*bind)(struct gw_interceptor* self, const char* name, const gw_intercepted_op** op,
                  gw_error* error);
  // Zero if no handler of the op would look at a call's tensors.
  int (*needs_arguments)(struct gw_interceptor* self, const gw_intercepted_op* op);
  // Runs the op on this thread, at once.
  gw_code (*run)(struct gw_interceptor* self, gw_interception* call, gw_error* error);
  // Calls `write`, and takes the copies that it makes of copy-on-write memory for this runtime's.
  void (*run_as_writer)(struct gw_interceptor* self, void (*write)(void* context), void* context);
  // The `storage` that `allocate` gave with `data`, or null.
  gw_handle* (*storage_at)(gw_call_memory* memory, const void* data);
} gw_interceptor;

// A counted reference to a buffer of an added device.
typedef struct gw_device_memory gw_device_memory;

// An added kind of device, as the framework's own. It lives as long as the process, and fails once
// its runtime has ended. All are thread-safe.
//
// For a tensor on it, the `owner.context` of a gw_memory is a gw_device_memory, whether that is
// given to `wrap` or by `view`. Its `data` is the address that the host knows the memory by.
typedef struct gw_framework_device {
  const char* name;  // the framework's
  DLDeviceType type;
  int32_t count;
  int shares_memory;
  gw_code (*check_open)(struct gw_framework_device* self, gw_error* error);

  gw_code (*allocate)(struct gw_framework_device* self, int32_t ordinal, size_t size,
                      gw_device_memory** memory, void** address, gw_error* error);
  // Takes `owner`, even if it fails. The bytes become the memory's mirror. With `blank`, they are
  // of no value, and the device need not be given them.
  gw_code (*adopt)(struct gw_framework_device* self, int32_t ordinal, void* address, size_t size,
                   gw_owner owner, int blank, gw_device_memory** memory, gw_error* error);
  void (*retain)(gw_device_memory* memory);
  void (*release)(void* memory);

  // Lets the host read the memory at its address, or write it, until a kernel next uses it. `op` is
  // what that is for, or null.
  gw_code (*to_host)(struct gw_framework_device* self, gw_device_memory* memory, int writes,
                     const gw_intercepted_op* op, gw_error* error);
  // A copy in or out that the framework's user has asked for, which the policy does not forbid.
  gw_code (*transfer)(struct gw_framework_device* self, gw_device_memory* memory, size_t offset,
                      void* host, size_t size, int inwards, gw_error* error);
  gw_code (*synchronize)(struct gw_framework_device* self, int32_t ordinal, gw_error* error);
} gw_framework_device;

// What a thread's ops went to before `enter`.
typedef struct gw_outer_scope {
  gw_front_end_state* state;
  uint64_t settings;
} gw_outer_scope;

typedef struct gw_front_end {
  uint32_t abi_version;

  // `key` is static text that names what in the framework sends ops here.
  gw_code (*open)(gw_interceptor* runtime, gw_front_end_state** state, const char** key,
                  gw_error* error);
  void (*close)(gw_front_end_state* state);
  // Sends this thread's ops through that state's runtime, until `leave`.
  gw_outer_scope (*enter)(gw_front_end_state* state);
  void (*leave)(gw_outer_scope outer);

  // Shares a built-in kernel's loop among the framework's threads. Ranges start at whole grains.
  void (*loop)(int64_t count, int64_t grain,
               void (*body)(int64_t begin, int64_t end, void* context), void* context);
  // This thread's current stream on a GPU: the CUstream, and the framework's own number for it.
  gw_code (*current_stream)(int32_t gpu, void** stream, int64_t* number, gw_error* error);
  // Allocates for the stream with that number, or if that is null for the current one. The caller
  // takes `storage`, a tensor with no elements that keeps `data` alive.
  gw_code (*allocate)(int32_t gpu, const int64_t* stream, size_t size, void** data,
                      gw_handle** storage, gw_error* error);

  // From now on that device's ops go through that state's runtime. It can be done once in a
  // process.
  gw_code (*add_device)(gw_front_end_state* state, gw_framework_device* device, gw_error* error);
} gw_front_end;

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_INTERCEPT_ABI_H_
