// Gangway for generated code and other languages. C99. gangway/runtime.h has the full contracts,
// and gangway/kernel_abi.h adds kernels, tensor types and conversions.
//
// A function that can fail returns null, or a status that the caller frees. It then leaves its
// outputs null. Arguments are borrowed unless their comment says "takes". All are thread-safe.
//
// A pointer to options may be null. Otherwise zero the struct and set its `struct_size`. Such a
// struct may gain fields at its end, and a library refuses one that sets a field it does not know.
#ifndef GANGWAY_C_API_H_
#define GANGWAY_C_API_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#include "gangway/c_types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gw_status gw_status;
typedef struct gw_runtime gw_runtime;
// A tensor of any type, which may be pending. It may outlive its runtime.
typedef struct gw_tensor gw_tensor;
// An op that has been looked up, with its attributes.
typedef struct gw_bound_op gw_bound_op;
// What an op gives back, possibly before it has run.
typedef struct gw_results gw_results;

// Each of these accepts null, which is success.
GW_EXPORT gw_code gw_status_code(const gw_status* status);
GW_EXPORT const char* gw_status_message(const gw_status* status);
GW_EXPORT void gw_status_free(gw_status* status);

// ---- Runtimes ----

enum {
  GW_FORBID_COPIES = 1U << 0,
  GW_FORBID_HOST_SYNCS = 1U << 1,
  GW_FORBID_HOST_PLACEMENT = 1U << 2,  // of a device's op whose plugin has no kernel for it
  GW_FORBID_FALLBACK = 1U << 3,        // except for `fallback_ops`
};

// See Tolerance in gangway/kernel.h.
typedef struct gw_tolerance {
  DLDataType dtype;
  double relative;
  double absolute;
} gw_tolerance;

typedef struct gw_runtime_options {
  size_t struct_size;
  // Null for no GPU. Else "real", "simulated", a path, or "" to let GANGWAY_CUDA_DRIVER decide.
  const char* cuda_driver;
  // Issuing an op beyond this many unfinished ones waits for some to finish. 0 for the default.
  size_t max_pending_ops;
  // Null, or the file that gets a timeline for Perfetto.
  const char* trace_path;
  uint64_t forbidden;  // GW_FORBID_*
  const char* const* fallback_ops;
  size_t num_fallback_ops;
  // Like `max_pending_ops`, for the bytes that unfinished ops hold. 0 for the default of 1 GiB.
  size_t max_pending_bytes;
  // Given each failure of a write or a stateful op that nobody has been told of, when the runtime
  // ends or the process exits. Null for stderr.
  void (*on_error)(void* context, const gw_status* error);
  // Given each warning of a framework's kernel. Null to let the framework print it.
  void (*on_warning)(void* context, const char* message);
  void* handler_context;
  // Nonzero to run the legacy op beside each native call, and put what differs in the report.
  uint64_t verify;
  const gw_tolerance* tolerances;
  size_t num_tolerances;
  // Ops that pass over their native kernels: names, or patterns such as "aten::add*".
  const char* const* force_fallback;
  size_t num_force_fallback;
} gw_runtime_options;

typedef struct gw_plugin_options {
  size_t struct_size;
  // Your framework context, such as a TFE_Context, or null.
  void* context;
  // Each plugin documents its own.
  const char* const* setting_keys;
  const char* const* setting_values;
  size_t num_settings;
} gw_plugin_options;

enum {
  GW_COPY_DEFAULT = 0,  // if needed, or never in a runtime that forbids copies
  GW_COPY_NEVER = 1,
  GW_COPY_IF_NEEDED = 2,
  GW_COPY_ALWAYS = 3,
};

typedef struct gw_call_options {
  size_t struct_size;
  // Where the result goes, or the op runs. Null to follow the tensors.
  const DLDevice* device;
  uint64_t copy;  // GW_COPY_*. Any but the default overrides GW_FORBID_COPIES.
} gw_call_options;

GW_EXPORT gw_status* gw_runtime_create(const gw_runtime_options* options, gw_runtime** runtime);
// Finishes the writes and stateful ops, cancels the other ops that have not started, and waits for
// the rest. Accepts null.
GW_EXPORT void gw_runtime_destroy(gw_runtime* runtime);
GW_EXPORT gw_status* gw_runtime_load_plugin(gw_runtime* runtime, const char* name,
                                            const gw_plugin_options* options);
// Waits for every op issued so far. Fails if a write or a stateful op has failed unheard.
GW_EXPORT gw_status* gw_runtime_synchronize(gw_runtime* runtime);
// The CUstream that ops on a GPU use, and that DLPack tensors are exchanged on.
GW_EXPORT gw_status* gw_runtime_stream(gw_runtime* runtime, int32_t gpu, void** stream);
// By a name such as "cpu", "gpu:0" or "npu:0". An added kind has a device type of Gangway's own,
// which holds for this process. In a DLTensor of that type, `data` is the handle.
GW_EXPORT gw_status* gw_runtime_find_device(gw_runtime* runtime, const char* name,
                                            DLDevice* device);
// The report as one JSON object. The caller frees it with free().
GW_EXPORT gw_status* gw_runtime_report(gw_runtime* runtime, char** json);
// Saves some calls of each op from the first of these to the second, for `gangway replay`.
GW_EXPORT gw_status* gw_runtime_start_capture(gw_runtime* runtime, const char* folder);
GW_EXPORT gw_status* gw_runtime_finish_capture(gw_runtime* runtime);

// ---- Tensors ----

// Takes `managed`: its deleter runs once, even on failure.
GW_EXPORT gw_status* gw_tensor_from_dlpack(gw_runtime* runtime, DLManagedTensorVersioned* managed,
                                           const gw_call_options* options, gw_tensor** tensor);
// Waits for the tensor and shares it. The caller calls the deleter.
GW_EXPORT gw_status* gw_tensor_to_dlpack(gw_runtime* runtime, const gw_tensor* tensor,
                                         const gw_call_options* options,
                                         DLManagedTensorVersioned** managed);

// Takes a plugin's own C handle, such as a TFE_TensorHandle, unless it fails. The dtype, shape and
// device are read from the handle.
GW_EXPORT gw_status* gw_tensor_from_legacy(gw_runtime* runtime, const char* plugin, void* handle,
                                           gw_tensor** tensor);
// Waits for the ops that use the tensor and gives the plugin's own C handle to it, with no change
// of refcount. It is the same handle each time, valid until `tensor` is released, unless it no
// longer shows the tensor: the next borrow then replaces it. That happens after a write has moved
// or reshaped either, and always for a copy of writable memory. A plugin that can write is never
// given such a copy.
GW_EXPORT gw_status* gw_tensor_borrow_legacy(gw_runtime* runtime, gw_tensor* tensor,
                                             const char* plugin, void** handle);

#define GW_MAX_RANK 254

typedef struct gw_tensor_description {
  const char* dtype_name;  // static text: "float32", "string", "opaque"
  DLDataType dtype;        // zero for strings and opaque values
  DLDevice device;
  int32_t rank;
  int64_t shape[GW_MAX_RANK];
} gw_tensor_description;

// Waits for the tensor, and gives its error if it has one. `description` may be null.
GW_EXPORT gw_status* gw_tensor_wait(const gw_tensor* tensor, gw_tensor_description* description);
// Accepts null.
GW_EXPORT void gw_tensor_release(gw_tensor* tensor);

// ---- Ops ----

enum {
  GW_OPERAND_NONE = 0,
  GW_OPERAND_TENSOR = 1,
  GW_OPERAND_BOOL = 2,
  GW_OPERAND_INT = 3,
  GW_OPERAND_FLOAT = 4,
  GW_OPERAND_COMPLEX = 5,
  GW_OPERAND_STRING = 6,
  GW_OPERAND_DTYPE = 7,
  GW_OPERAND_DEVICE = 8,
  GW_OPERAND_LIST = 9,
};

// An argument or a result.
typedef struct gw_operand {
  const char* name;  // of an attribute or a keyword, and otherwise null
  uint32_t kind;     // GW_OPERAND_*
  union {
    gw_tensor* tensor;
    int64_t integer;  // GW_OPERAND_BOOL too
    double real;
    double complex_parts[2];
    gw_bytes string;
    DLDataType dtype;
    DLDevice device;
    struct {
      const struct gw_operand* items;
      size_t size;
    } list;
  } as;
} gw_operand;

// Issues an op, and never waits for an input. Fails only for malformed arguments: the op's own
// error is in its results. Lists nest at most 32 deep. Any op takes an argument named "into": a
// tensor, or a list of them, that its first results are to be written into.
GW_EXPORT gw_status* gw_execute(gw_runtime* runtime, const char* op, const gw_operand* args,
                                size_t num_args, const gw_call_options* options,
                                gw_results** results);

// Looks an op up once, for many calls. Each of `attrs` has a name. Fails if no kernel or plugin has
// the op. The caller releases it, and does not call it once the runtime has been destroyed.
GW_EXPORT gw_status* gw_bind(gw_runtime* runtime, const char* op, const gw_operand* attrs,
                             size_t num_attrs, const gw_call_options* options, gw_bound_op** bound);
// gw_execute, with the bound attributes and options. Thread-safe.
GW_EXPORT gw_status* gw_bound_op_execute(const gw_bound_op* bound, const gw_operand* args,
                                         size_t num_args, gw_results** results);
// Accepts null.
GW_EXPORT void gw_bound_op_release(gw_bound_op* bound);

// The op's `index`th tensor, counting through any lists. Never waits. The caller releases it.
GW_EXPORT gw_status* gw_results_tensor(const gw_results* results, size_t index, gw_tensor** tensor);
// Waits for the op. `values` and `count` may both be null. If not, they get all its results,
// tensors or not, which `results` owns.
GW_EXPORT gw_status* gw_results_wait(gw_results* results, const gw_operand** values, size_t* count);
// Fails the op with GW_CANCELLED, unless it has started. Returns 1 if it did. Accepts null.
GW_EXPORT int gw_results_cancel(const gw_results* results);
// Does not cancel the op. Accepts null.
GW_EXPORT void gw_results_release(gw_results* results);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_C_API_H_
