// The C interface between Gangway and a legacy runtime. A plugin is a shared library that exports
// gw_get_plugin and nothing else. docs/plugins.md shows how to start one.
//
// Rules that hold for every function:
//  - Ownership. Arguments are borrowed for the call unless their comment says "takes". A call that
//    fails takes nothing and returns nothing: the caller still owns all that it passed.
//  - Errors. A function that can fail returns GW_OK, or describes the failure through `error` and
//    returns its code. No exception crosses, and bad input never aborts.
//  - Threads. Any function may be called from any thread, concurrently. Only `execute`, `view`,
//    `resolve` and `fence` may block for long.
//  - Growth. A struct that starts with `struct_size` may gain fields at its end. Whoever allocates
//    it sets the size and zeroes the rest; the other side touches only the fields that fit.
#ifndef GANGWAY_PLUGIN_ABI_H_
#define GANGWAY_PLUGIN_ABI_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#include "gangway/c_types.h"

#ifdef __cplusplus
extern "C" {
#endif

// Changes only if the ABI breaks. Growth does not change it.
#define GW_PLUGIN_ABI_VERSION 1

// One instance of the legacy runtime.
typedef struct gw_legacy gw_legacy;
// The legacy runtime's own C handle to a value, such as a TFE_TensorHandle. Embedders exchange
// these with the framework, so each plugin documents what it points to.
typedef struct gw_handle gw_handle;
// An op that `find_op` resolved. Valid until its runtime is destroyed.
typedef struct gw_op gw_op;
// Thread-local framework settings, such as grad mode, captured to be applied on another thread.
typedef struct gw_thread_state gw_thread_state;

typedef struct gw_error {
  // Records why a call failed: the cause and, if there is one, the remedy. Copies `message`.
  void (*set)(struct gw_error* self, const char* message);
} gw_error;

// A reference to memory. `drop(context)` is called exactly once, on any thread, but never from a
// CUDA host function or under a lock that a function of this table takes.
typedef struct gw_owner {
  void* context;
  void (*drop)(void* context);
} gw_owner;

// ---- The runtime -------------------------------------------------------------------------------

typedef struct gw_create_args {
  size_t struct_size;
  // The embedder's framework context to use (a TFE_Context, say), or null to make one. It stays the
  // embedder's, and outlives the runtime.
  void* context;
  // cuGetProcAddress_v2 of the CUDA driver that Gangway uses, or null if it uses none.
  void* cuda_get_proc_address;
  // Plugin-specific settings. An unknown key is an error.
  const char* const* option_keys;
  const char* const* option_values;
  size_t num_options;
} gw_create_args;

enum {
  // A tensor's value never changes (TensorFlow). Gangway never writes memory that such a runtime
  // owns or still holds.
  GW_LEGACY_IMMUTABLE = 1U << 0,
  // `execute` orders device work on the stream that it is given, and `follow` is implemented.
  // Without it the runtime hides its stream, and the host waits at each boundary.
  GW_LEGACY_TAKES_STREAM = 1U << 1,
  // What `wrap` accepts beyond compact, writable memory:
  GW_LEGACY_STRIDED = 1U << 2,           // any non-negative strides
  GW_LEGACY_NEGATIVE_STRIDES = 1U << 3,  // negative strides too
  GW_LEGACY_READ_ONLY = 1U << 4,         // read-only memory, which it will not write
  // With GW_LEGACY_TAKES_STREAM: a GW_TENSOR_UNALIASED result's memory, once freed, is reused only
  // by later work on the stream that `execute` was given. So Gangway lets go of such a result
  // without waiting for that stream. The runtime may remember the stream, and use it to free the
  // memory much later, so Gangway never destroys its own streams once such a plugin is loaded.
  GW_LEGACY_ALLOCATES_ON_STREAM = 1U << 5,
  // Stateful ops may run at once if each one's caller waits for it. Then one can be called from
  // inside another, on any thread.
  GW_LEGACY_CONCURRENT_STATE = 1U << 6,
};

// All pointers stay valid until the runtime is destroyed.
typedef struct gw_legacy_info {
  size_t struct_size;
  uint32_t flags;  // GW_LEGACY_*
  // Of the first element given to `wrap`, in bytes: a power of two, at most 64. Elements are
  // always aligned to their own size as well.
  uint32_t alignment;
  // The dtypes that `wrap` accepts.
  const DLDataType* dtypes;
  size_t num_dtypes;
  // The devices, as {kDLCPU, 0} or {kDLCUDA, CUDA ordinal}, and for each the runtime's own full
  // name for it. Several names may map to one device; ops run on the first.
  const DLDevice* devices;
  const char* const* device_names;
  size_t num_devices;
  // The highest rank that `wrap` accepts.
  int32_t max_rank;
  // The framework's own, to show to people. May be null.
  const char* version;
} gw_legacy_info;

// ---- Tensors -----------------------------------------------------------------------------------

enum {
  // `dtype` is meaningful and the value has a form that `view` can show.
  GW_FORM_DENSE = 0,
  // Byte strings, on the host. See `read_strings`.
  GW_FORM_STRINGS = 1,
  // No dense form: a resource, or a sparse, quantised or meta tensor. Only ops can use it.
  GW_FORM_OPAQUE = 2,
};

enum {
  // The runtime labels it as on a GPU, but keeps its bytes on the host.
  GW_TENSOR_HOST_RESIDENT = 1U << 0,
  // The memory does not hold the values yet (a lazy conjugate or negation). See `resolve`.
  GW_TENSOR_LAZY = 1U << 1,
  // The runtime differentiates through it, so Gangway's built-in kernels leave it to the runtime.
  GW_TENSOR_REQUIRES_GRAD = 1U << 2,
  // No other live handle has its `storage_id`. Optional: it spares a result the search for aliases.
  GW_TENSOR_UNALIASED = 1U << 3,
  // It is dense, and not compact. Optional: the report then gives its strides.
  GW_TENSOR_STRIDED = 1U << 4,
};

typedef struct gw_tensor_info {
  size_t struct_size;
  uint32_t form;   // GW_FORM_*
  uint32_t flags;  // GW_TENSOR_*
  DLDataType dtype;
  DLDevice device;  // where the bytes are, whatever the runtime's label says
  int32_t rank;
  // The caller supplies `shape`. The plugin fills it if `rank <= shape_capacity`.
  int32_t shape_capacity;
  int64_t* shape;
  // Equal for live handles that alias one another, and kept when their memory is reallocated. Zero
  // in an immutable runtime, and for a value with no memory.
  uintptr_t storage_id;
  // Static text that says what an opaque value is, such as "resource".
  const char* opaque_kind;
} gw_tensor_info;

// A dense tensor together with the allocation that it lies in.
typedef struct gw_memory {
  size_t struct_size;
  // `tensor.data` is the start of the allocation and `tensor.byte_offset` leads to the first
  // element. The device type is kDLCPU or kDLCUDA.
  DLTensor tensor;
  size_t allocation_size;
  uint64_t flags;  // DLPACK_FLAG_BITMASK_READ_ONLY
  gw_owner owner;
  // Given to `wrap` with read-only memory, or else null. A runtime that copies such memory in order
  // to write it first calls this with `owner.context`, and fails the write if this does.
  gw_code (*before_copy)(void* context, gw_error* error);
  // Given to `view`, or else null. The caller keeps these bytes alive already, so an allocation
  // that has bytes and lies within them needs no `owner`.
  const void* kept_data;
  size_t kept_size;
} gw_memory;

// ---- Ops ---------------------------------------------------------------------------------------

enum {
  GW_VALUE_NONE = 0,
  GW_VALUE_TENSOR = 1,
  GW_VALUE_BOOL = 2,
  GW_VALUE_INT = 3,
  GW_VALUE_FLOAT = 4,
  GW_VALUE_COMPLEX = 5,
  GW_VALUE_STRING = 6,
  GW_VALUE_DTYPE = 7,
  GW_VALUE_DEVICE = 8,
  GW_VALUE_LIST = 9,
  // A result that is a written argument, whose own handle is in `as.tensor`. Nobody takes that.
  // Only for a call with GW_CALL_TAKES_ARGUMENTS_BACK.
  GW_VALUE_ARGUMENT = 10,
};

// An argument or a result. What has no kind of its own travels as a string (a function, a memory
// format, a dtype that DLPack lacks, such as "string" or "resource") or as a list (a shape).
typedef struct gw_value {
  uint32_t kind;  // GW_VALUE_*
  union {
    struct {
      // Always set for `execute` and in results. For `effects` it is null. For `place` it is set
      // only if the tensor is in this runtime already; if not, the other fields describe it.
      gw_handle* handle;
      uint32_t form;
      DLDataType dtype;
      int32_t rank;
    } tensor;
    int64_t integer;  // GW_VALUE_BOOL too
    double real;
    double complex_parts[2];
    gw_bytes string;
    DLDataType dtype;
    DLDevice device;
    struct {
      const struct gw_value* items;
      size_t size;
    } list;
  } as;
} gw_value;

enum {
  // Reads or changes state outside its arguments (resources, random generators, files). Such ops
  // run one at a time, in issue order.
  GW_OP_STATEFUL = 1U << 0,
  // May write an argument. `effects` says which.
  GW_OP_WRITES = 1U << 1,
  // Callers rely on a result aliasing an argument.
  GW_OP_VIEW = 1U << 2,
  // A stateful op that may wait without limit, as for a queue. A front end that answers signals
  // runs it on another thread.
  GW_OP_BLOCKS = 1U << 3,
  // What `effects` says depends only on the number of arguments and their names, so it is asked
  // once.
  GW_OP_FIXED_EFFECTS = 1U << 4,
  // It is only a way to call other ops, which the plugin's `front_end` can send to the runtime.
  GW_OP_COMPOSITE = 1U << 5,
  // The elements that it gives or adds are unspecified, so no kernel's are wrong.
  GW_OP_UNINITIALISED = 1U << 6,
};

enum {
  GW_ARG_WRITTEN = 1U << 0,  // from `effects`: every tensor in the argument may be written
  GW_ARG_ON_HOST = 1U << 1,  // from `place`: the kernel takes the argument in host memory
};

enum {
  GW_CALL_TAKES_ARGUMENTS_BACK = 1U << 0,  // see GW_VALUE_ARGUMENT
  GW_CALL_INTO = 1U << 1,                  // see `takes_destinations`
  GW_CALL_INTERCEPTS = 1U << 2,  // the ops that a composite one calls are to reach the front end
};

// What `execute` may say of a call, to spare Gangway from assuming the worst.
enum {
  GW_OUTCOME_WROTE_NOTHING = 1U << 0,  // it failed before it can have written anything
  GW_OUTCOME_KEPT_LAYOUTS = 1U << 1,  // each written tensor is dense, and lies exactly where it did
};

// The plugin's own state for calls that are alike. See `prepare`.
typedef struct gw_prepared gw_prepared;

typedef struct gw_call {
  size_t struct_size;
  const gw_op* op;
  // Positional arguments come first and have null names. Named ones are attributes or keywords.
  const gw_value* args;
  const char* const* names;
  size_t num_args;
  // Where to run. For `execute`, each tensor is on it, or on the host if `place` asked for that.
  DLDevice device;
  // On a GPU with GW_LEGACY_TAKES_STREAM, a CUstream of the device's primary context. The op's
  // work starts after what is queued on it, and whatever is queued on it next starts after that
  // work, even if the op fails.
  void* stream;
  // What the issuing thread captured, or null if this is that thread.
  const gw_thread_state* thread_state;
  // May be null, and need not be called. With GW_LEGACY_IMMUTABLE, `execute` may call it once, on
  // its own thread, when the framework has its own references and no handle in `args` will be used
  // again. Gangway releases those that it has no more use for, so results can reuse their memory.
  void (*release_args)(void* context);
  void* release_args_context;
  // May be null. `execute` gives it each warning of the framework's, on its own thread.
  gw_error* warnings;
  uint32_t flags;     // GW_CALL_*
  uint32_t* outcome;  // may be null; `execute` sets GW_OUTCOME_* in it
  // What `prepare` gave for a call like this one. Null if it was not asked.
  gw_prepared* prepared;
} gw_call;

typedef struct gw_result_sink {
  // Receives all results in one call, once a successful `execute` has made them all. Takes
  // every handle in them, and copies the rest.
  void (*set)(struct gw_result_sink* self, const gw_value* results, size_t count);
} gw_result_sink;

// Receives byte strings one at a time, and copies them.
typedef struct gw_bytes_sink {
  void (*add)(struct gw_bytes_sink* self, gw_bytes bytes);
} gw_bytes_sink;

enum {
  GW_PARAMETER_LIST = 1U << 0,
  GW_PARAMETER_OPTIONAL = 1U << 1,  // it may be none, or if it is a list so may its items
  GW_PARAMETER_NAMED = 1U << 2,     // it cannot be given by position
  GW_PARAMETER_INFERRED = 1U << 3,  // named, and follows from the tensors: no kernel is given it
  // A tensor that Gangway is to make of any numbers or strings that it is given in its place.
  // Without this flag they are passed on.
  GW_PARAMETER_MAKES_TENSOR = 1U << 4,
  GW_PARAMETER_WRITTEN = 1U << 5,  // a result that is one of the arguments that the op writes
  // The last positional one, and a list, whose items may also be given one by one.
  GW_PARAMETER_VARIADIC = 1U << 6,
  GW_PARAMETER_FRESH = 1U << 7,  // a result that no later write to an argument changes
};

// One of an op's parameters, or of its results.
typedef struct gw_parameter {
  size_t struct_size;
  const char* name;
  // The GW_VALUE_* that it takes, or that its items do. GW_VALUE_COMPLEX stands for any number, and
  // GW_VALUE_NONE for anything.
  uint32_t kind;
  uint32_t flags;             // GW_PARAMETER_*
  size_t length;              // unless 0, one item stands for a list of this many
  const gw_value* otherwise;  // its default, or null
  // What each small integer stands for, as for an enum.
  const gw_value* choices;
  size_t num_choices;
  // With GW_PARAMETER_MAKES_TENSOR: its one dtype, or the parameter that names its dtype, or
  // neither.
  DLDataType dtype;
  const char* dtype_from;
  // With GW_PARAMETER_INFERRED, for the version of an op that a call wants. Below this the op had
  // another meaning, so no kernel is given the call.
  int64_t least;
} gw_parameter;

// Receives an op's parameters and results, in order, and copies them.
typedef struct gw_schema_sink {
  void (*add_parameter)(struct gw_schema_sink* self, const gw_parameter* parameter);
  void (*add_result)(struct gw_schema_sink* self, const gw_parameter* result);
} gw_schema_sink;

// ---- The table ---------------------------------------------------------------------------------

// Every function is required unless it says when it may be null.
typedef struct gw_plugin {
  size_t struct_size;
  uint32_t abi_version;
  const char* name;       // names the tensor type too: "tensorflow"
  const char* op_prefix;  // "tf."

  gw_code (*create)(const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
                    gw_error* error);
  // Called after every handle that Gangway held has been released. A forked child neither destroys
  // an instance that it has inherited, nor releases that one's handles on a GPU.
  void (*destroy)(gw_legacy* legacy);

  // Makes a handle over `memory` without copying, and takes `memory->owner`. Strides are never
  // null. The memory meets gw_legacy_info's requirements. An empty tensor may have null data.
  gw_code (*wrap)(gw_legacy* legacy, const gw_memory* memory, gw_handle** handle, gw_error* error);
  // Describes a handle without waiting for the device.
  gw_code (*inspect)(gw_legacy* legacy, gw_handle* handle, gw_tensor_info* info, gw_error* error);
  // Shows a dense handle's memory, lazy or not. The caller points `tensor.shape` and
  // `tensor.strides` at room for the handle's rank. The caller takes `memory->owner`, which keeps
  // the allocation alive even if the handle is released or given other memory. A runtime that
  // hides its stream returns only when the work that produces the tensor has finished.
  gw_code (*view)(gw_legacy* legacy, gw_handle* handle, gw_memory* memory, gw_error* error);
  // Copies a lazy tensor's values to new, compact memory on its device. `stream` is as in gw_call.
  // May be null if no tensor is ever lazy.
  gw_code (*resolve)(gw_legacy* legacy, gw_handle* handle, void* stream, gw_handle** resolved,
                     gw_error* error);
  // Returns another reference to the same value, which may be another pointer. Cannot fail.
  gw_handle* (*retain)(gw_legacy* legacy, gw_handle* handle);
  // Takes `handle`.
  void (*release)(gw_legacy* legacy, gw_handle* handle);

  // Copy strings in and out, in row-major order. Both null if the runtime has no strings.
  gw_code (*make_strings)(gw_legacy* legacy, const int64_t* shape, int32_t rank,
                          const gw_bytes* strings, gw_handle** handle, gw_error* error);
  gw_code (*read_strings)(gw_legacy* legacy, gw_handle* handle, gw_bytes_sink* sink,
                          gw_error* error);

  // Looks an op up by its full name, prefix included, and gives its GW_OP_* flags. Returns
  // GW_NOT_FOUND if there is none. Gangway remembers only successes.
  gw_code (*find_op)(gw_legacy* legacy, const char* name, const gw_op** op, uint32_t* flags,
                     gw_error* error);
  // Gives every op's full name.
  void (*list_ops)(gw_legacy* legacy, gw_bytes_sink* sink);
  // For a GW_OP_WRITES op, sets GW_ARG_WRITTEN in the zeroed `arg_flags`, one per argument. Called
  // when the op is issued, so nothing is known of its tensors. May be null if no op writes.
  gw_code (*effects)(gw_legacy* legacy, const gw_call* call, uint8_t* arg_flags, gw_error* error);
  // Asks whether the call can run on `call->device`, a GPU. Returns GW_UNIMPLEMENTED if there is no
  // such kernel, and Gangway then runs it on the host. Otherwise sets GW_ARG_ON_HOST in the zeroed
  // `arg_flags`. May be null if there are no GPUs.
  gw_code (*place)(gw_legacy* legacy, const gw_call* call, uint8_t* arg_flags, gw_error* error);
  // Runs the op, and makes no transfer between devices that the op itself does not ask for. Host
  // results are complete on return, unless they are in pinned memory and wait for `stream`. An op
  // may change the shape, strides or storage of a handle that it writes; Gangway inspects those
  // again.
  gw_code (*execute)(gw_legacy* legacy, const gw_call* call, gw_result_sink* results,
                     gw_error* error);

  // Both null if the runtime has no thread-local settings. The caller takes the captured state,
  // and gives it back to `release_thread_state`.
  gw_thread_state* (*capture_thread_state)(gw_legacy* legacy);
  void (*release_thread_state)(gw_legacy* legacy, gw_thread_state* state);

  // Orders all work that the runtime has queued on a GPU so far. With GW_LEGACY_TAKES_STREAM it
  // makes `stream` wait for that work. Otherwise `stream` is null and it blocks until the work has
  // finished. May be null if there are no GPUs.
  gw_code (*fence)(gw_legacy* legacy, DLDevice device, void* stream, gw_error* error);
  // The opposite of `fence`: work that the framework's own users queue from now on waits for what
  // is on `stream`. May be null without GW_LEGACY_TAKES_STREAM.
  gw_code (*follow)(gw_legacy* legacy, DLDevice device, void* stream, gw_error* error);

  // Gives `parts` a handle to each dense tensor that an opaque value is made of, such as a sparse
  // tensor's indices and values. They alias its memory. May be null if no value has such parts, or
  // if the runtime is immutable.
  gw_code (*parts)(gw_legacy* legacy, gw_handle* handle, gw_result_sink* parts, gw_error* error);
  // Says that something other than the framework is about to write a tensor that its users hold.
  // `thread_state` is as in gw_call. If it fails, that write is not made. May be null.
  gw_code (*note_write)(gw_legacy* legacy, gw_handle* handle, const gw_thread_state* thread_state,
                        gw_error* error);
  // Says that the framework's user is about to get a tensor. On a GPU that is after `follow`, and
  // its allocator must not reuse the memory before their work on it has finished. May be null.
  gw_code (*note_borrow)(gw_legacy* legacy, gw_handle* handle, gw_error* error);

  // Null, unless the plugin cannot work in this process, as beside another version of its framework
  // than it was built for. Then it is the cause and the remedy, and only `struct_size` and
  // `abi_version` need be set besides.
  const char* refusal;

  // Both null unless the framework counts the writes to a tensor, as in PyTorch's version. The
  // first gives a reference to that count which does not keep the tensor. Its context is the same
  // for tensors that share a count, and null for one that has none. The second adds `writes` to
  // such a context's count, and returns 0 if no tensor has it any more. Neither may block.
  gw_owner (*write_counter)(gw_legacy* legacy, gw_handle* handle);
  int (*count_writes)(void* counter, int writes);

  // Nonzero if an op's name, which starts with no plugin's prefix, is of the framework's kind. May
  // be null.
  int (*owns_op)(const char* name);

  // Both may be null. `prepare` does the work that calls which are alike have in common: those of
  // one op on one device, whose arguments differ only in their tensors' shapes and contents. It
  // gets the first such call, just before `execute` does. Gangway keeps the results of an op's last
  // 32 kinds of call, and gives each to one `execute` at a time, which may change it. It also keeps
  // what `place` said of them, unless they have an opaque argument.
  gw_code (*prepare)(gw_legacy* legacy, const gw_call* call, gw_prepared** prepared,
                     gw_error* error);
  void (*release_prepared)(gw_legacy* legacy, gw_prepared* prepared);

  // Gives the op's schema, to which Gangway binds a native kernel's arguments. May be null, or
  // return GW_UNIMPLEMENTED for an op that has none.
  gw_code (*describe_op)(gw_legacy* legacy, const gw_op* op, gw_schema_sink* schema,
                         gw_error* error);

  // For a call with GW_CALL_INTO, whose argument "into" is a compact tensor, or a list of them,
  // that overlaps no other. Nonzero if `place` and `execute` take that call: `execute` then writes
  // each result there and gives none. It fails if a shape differs, and writes nothing beside those
  // tensors. The tensors are described as for `place`. May be null, and Gangway then copies.
  int (*takes_destinations)(gw_legacy* legacy, const gw_call* call);

  // Both may be null. The first gives the state of each random generator that the call could draw
  // on, and the second puts those back. With them, a stateful op may be run twice to check a
  // kernel.
  gw_code (*get_random_state)(gw_legacy* legacy, const gw_call* call, gw_bytes_sink* states,
                              gw_error* error);
  gw_code (*set_random_state)(gw_legacy* legacy, const gw_call* call, const gw_bytes* states,
                              gw_error* error);

  // Null, but in a plugin that comes with Gangway. See gangway/intercept_abi.h.
  const struct gw_front_end* front_end;
} gw_plugin;

// The plugin's one export. The table lives as long as the process.
GW_EXPORT const gw_plugin* gw_get_plugin(void);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_PLUGIN_ABI_H_
