// Devices, kernels, tensor types and conversions in C99. A kernel library is a shared object that
// exports gw_get_kernels. It calls Gangway only through the pointers that it is given, so it links
// nothing of Gangway's, and one build serves a program, Python and the commands. docs/porting.md
// shows one.
//
// Any function here may be called from any thread, concurrently. Arguments are borrowed unless
// their comment says "takes".
#ifndef GANGWAY_KERNEL_ABI_H_
#define GANGWAY_KERNEL_ABI_H_

#include "gangway/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

// Grows when a struct here does. Gangway reads every version up to its own.
#define GW_KERNEL_ABI_VERSION 1

// ---- Devices ----

// A kind of device. DeviceKind, in gangway/device_kind.h, has the contracts. A function that fails
// may point `*why` at text that stays as it is until this thread's next call.
typedef struct gw_device_kind {
  const char* name;  // "npu"
  int32_t count;     // 0 stands for 1
  void* context;
  // Called once for each runtime that it is added to, before any of the rest. May be null.
  gw_code (*open)(void* context, const char** why);

  gw_code (*allocate)(void* context, int32_t ordinal, size_t size, void** handle, const char** why);
  void (*free)(void* context, int32_t ordinal, void* handle);
  // These return when the bytes have arrived.
  gw_code (*copy_in)(void* context, int32_t ordinal, void* handle, size_t offset, const void* from,
                     size_t size, const char** why);
  gw_code (*copy_out)(void* context, int32_t ordinal, void* handle, size_t offset, void* to,
                      size_t size, const char** why);
  // Null, unless the host can address the memory.
  void* (*host_address)(void* context, int32_t ordinal, void* handle);

  // All null, unless kernels return before their work is done. `stream` may be null even then.
  void* (*stream)(void* context, int32_t ordinal);
  gw_code (*record)(void* context, int32_t ordinal, void** event, const char** why);
  int (*is_done)(void* context, void* event);
  gw_code (*wait)(void* context, void* event, const char** why);
  gw_code (*finish)(void* context, int32_t ordinal, const char** why);
  void (*release)(void* context, void* event);
} gw_device_kind;

// ---- Kernels ----

// One call of an op. All that it gives is valid until the kernel returns. If one of its functions
// fails, return that code: Gangway has the message.
//
// A DLTensor that it fills in has strides, and its `data` is the first element. On a device that
// has been added, `data` is the handle and `byte_offset` leads to the first element.
typedef struct gw_kernel_call {
  // In the order of the op's schema, each with its name, and with defaults filled in. PyTorch may
  // give a number for a tensor. If no plugin has a schema for the op, they are as the caller gave
  // them.
  const gw_operand* args;
  size_t num_args;
  DLDevice device;

  // Gives a tensor argument's dtype, shape and device, for nothing. `data` and `strides` are null.
  gw_code (*peek)(struct gw_kernel_call* self, const gw_operand* tensor, DLTensor* description);
  // Gives one on the call's device, with any strides. One that the op writes is the caller's own
  // memory, never a copy. Write no other.
  gw_code (*dense)(struct gw_kernel_call* self, const gw_operand* tensor, DLTensor* dense);
  // The same, as an object of a gw_tensor_type.
  gw_code (*object)(struct gw_kernel_call* self, const gw_operand* tensor, const char* type,
                    void** object);

  // Each of these adds a result, and a kernel adds one for each in the op's schema.
  // A compact tensor, to be filled in. It is where the caller wants it, if that fits.
  gw_code (*add_output)(struct gw_kernel_call* self, DLDataType dtype, int32_t rank,
                        const int64_t* shape, DLTensor* dense);
  // An argument, a number, or none.
  gw_code (*add_value)(struct gw_kernel_call* self, const gw_operand* value);
  // A view of the memory that `dense` gave for an argument.
  gw_code (*add_view)(struct gw_kernel_call* self, const gw_operand* base, const DLTensor* view);
  // Takes `object`, if there is such a type. Of `description`, the dtype and the shape are read.
  gw_code (*add_object)(struct gw_kernel_call* self, const char* type, void* object,
                        const DLTensor* description);
  // Makes one list of the last `count` results.
  gw_code (*group)(struct gw_kernel_call* self, size_t count);

  // On a GPU, touch memory only in `enqueue`, which is to queue work on the CUstream that it is
  // given. That work is ordered with all other work on what `dense` and `add_output` have given so
  // far. A kernel for an added device need not call this.
  gw_code (*submit)(struct gw_kernel_call* self, gw_code (*enqueue)(void* context, void* stream),
                    void* context);

  // Return what these return. The first lets the call fall back, if nothing has been written. The
  // report counts each reason, so leave sizes and values out of it.
  gw_code (*decline)(struct gw_kernel_call* self, const char* reason);
  gw_code (*fail)(struct gw_kernel_call* self, gw_code code, const char* message);
} gw_kernel_call;

enum {
  GW_KERNEL_ON_GPU = 1U << 0,    // on every GPU, instead of the host
  GW_KERNEL_REPLACES = 1U << 1,  // one that was added before; Gangway's own give way in any case
};

typedef struct gw_kernel {
  const char* op;  // "aten::addmm", "tf.MatMul"
  gw_code (*run)(gw_kernel_call* call, void* context);
  void* context;
  uint32_t flags;  // GW_KERNEL_*
  // A bit for each positional argument that it writes. Those that the op's plugin names need none.
  uint64_t writes;
  const char* device;  // the name of a gw_device_kind, or null for the host or GPUs
} gw_kernel;

// ---- Tensor types ----

// What a type needs of the memory that it shares. Gangway copies whatever falls short.
enum {
  GW_TYPE_COMPACT = 1U << 0,
  GW_TYPE_WRITABLE = 1U << 1,  // it might write even read-only memory
};

#define GW_MAX_BUFFERS 8

typedef struct gw_buffer {
  void* data;
  size_t size;
} gw_buffer;

// A tensor of such a type is a pointer of yours, and is on the host. Gangway keeps its dtype and
// shape. It is given only aligned elements, and no negative stride.
typedef struct gw_tensor_type {
  const char* name;
  // Takes `object`.
  void (*release)(void* object);
  // Gives all the memory that holds its values, and returns how many buffers that is. With this,
  // ops can write such a tensor, and its shares are cached. May be null.
  size_t (*buffers)(void* object, gw_buffer buffers[GW_MAX_BUFFERS]);
  const DLDataType* dtypes;  // null for any
  size_t num_dtypes;
  size_t alignment;  // of the first element: 0, or a power of two up to 64
  uint32_t flags;    // GW_TYPE_*
} gw_tensor_type;

// Between a type and dense host tensors. Gangway plans the rest of each route. Set one of the two
// functions. Either may point `*why` at static text when it fails, and if it shares it may return
// GW_UNIMPLEMENTED to let another route be taken.
typedef struct gw_conversion {
  const char* name;
  const char* type;
  // Zero if the result uses the source's memory. Gangway then keeps the source as long as the
  // result.
  int copies;
  // Gangway takes `*object`.
  gw_code (*from_dense)(void* context, const DLTensor* dense, void** object, const char** why);
  // `dense` is compact. To copy, fill in its memory. To share, set its `data`, and its `strides[]`.
  gw_code (*to_dense)(void* context, void* object, DLTensor* dense, const char** why);
  void* context;
} gw_conversion;

// ---- Registering ----

// Gangway copies the table and its names. The functions and their contexts must outlive the
// runtime, and those of a type or a device must outlive its tensors.
typedef struct gw_kernel_library {
  uint32_t abi_version;  // GW_KERNEL_ABI_VERSION
  const gw_kernel* kernels;
  size_t num_kernels;
  const gw_tensor_type* types;
  size_t num_types;
  const gw_conversion* conversions;
  size_t num_conversions;
  const gw_device_kind* devices;
  size_t num_devices;
} gw_kernel_library;

// A kernel library's one export. It is called each time that a runtime loads the library.
GW_EXPORT const gw_kernel_library* gw_get_kernels(void);

// The rest is for a program that links Gangway.

// If one of its kernels is refused, it adds nothing.
GW_EXPORT gw_status* gw_runtime_register(gw_runtime* runtime, const gw_kernel_library* library);
GW_EXPORT gw_status* gw_runtime_load_kernels(gw_runtime* runtime, const char* path);

// Takes `object`, if there is such a type. Of `description`, the dtype and the shape are read.
GW_EXPORT gw_status* gw_tensor_from_object(gw_runtime* runtime, const char* type, void* object,
                                           const DLTensor* description, gw_tensor** tensor);
// Waits for the tensor and converts it. The caller releases `converted`, which keeps `object`.
GW_EXPORT gw_status* gw_tensor_to_object(gw_runtime* runtime, const gw_tensor* tensor,
                                         const char* type, const gw_call_options* options,
                                         gw_tensor** converted, void** object);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // GANGWAY_KERNEL_ABI_H_
