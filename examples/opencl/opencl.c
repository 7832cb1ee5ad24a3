// A kernel library: the first OpenCL device as the device "opencl", and a few of ATen's ops for it.
//
// Its memory is cl_mem buffers, or with GANGWAY_OPENCL_SHARED=1 fine-grained shared memory.
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gangway/kernel_abi.h"

#define TRY(expression)                \
  do {                                 \
    const gw_code code = (expression); \
    if (code != GW_OK) return code;    \
  } while (0)

// ---- The device ----

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // for setting up, and kernels' arguments
static int shared;
static cl_device_id device;
static cl_context cl;
static cl_command_queue stream;  // for kernels
static cl_command_queue copies;  // so that a copy waits for no kernel but those that it must

static gw_code checked(cl_int error, const char** why) {
  static __thread char text[32];
  if (error == CL_SUCCESS) return GW_OK;
  snprintf(text, sizeof(text), "OpenCL's error %d", error);
  *why = text;
  const int full = error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_INVALID_BUFFER_SIZE ||
                   error == CL_OUT_OF_HOST_MEMORY;
  return full ? GW_RESOURCE_EXHAUSTED : GW_INTERNAL;
}

static gw_code set_up(const char** why) {
  cl_platform_id platform = NULL;
  *why = "there is no OpenCL platform";
  if (clGetPlatformIDs(1, &platform, NULL) != CL_SUCCESS) return GW_UNAVAILABLE;
  cl_int error = clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  if (error == CL_SUCCESS && cl == NULL) cl = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
  if (error == CL_SUCCESS && stream == NULL)
    stream = clCreateCommandQueueWithProperties(cl, device, NULL, &error);
  if (error == CL_SUCCESS) copies = clCreateCommandQueueWithProperties(cl, device, NULL, &error);
  return checked(error, why);
}

static gw_code open_device(void* context, const char** why) {
  pthread_mutex_lock(&mutex);
  const gw_code connected = copies == NULL ? set_up(why) : GW_OK;
  pthread_mutex_unlock(&mutex);
  if (connected != GW_OK || !shared) return connected;
  cl_device_svm_capabilities can = 0;
  clGetDeviceInfo(device, CL_DEVICE_SVM_CAPABILITIES, sizeof(can), &can, NULL);
  *why = "it has no fine-grained shared memory. Unset GANGWAY_OPENCL_SHARED";
  return (can & CL_DEVICE_SVM_FINE_GRAIN_BUFFER) != 0 ? GW_OK : GW_UNIMPLEMENTED;
}

static gw_code allocate(void* context, int32_t ordinal, size_t size, void** handle,
                        const char** why) {
  cl_int error = CL_SUCCESS;  // To Gangway a null handle is out of memory.
  *handle = shared ? clSVMAlloc(cl, CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER, size, 64)
                   : clCreateBuffer(cl, CL_MEM_READ_WRITE, size, NULL, &error);
  return checked(error, why);
}

static void free_memory(void* context, int32_t ordinal, void* handle) {
  shared ? clSVMFree(cl, handle) : (void)clReleaseMemObject(handle);
}

static gw_code copy_in(void* context, int32_t ordinal, void* handle, size_t offset,
                       const void* from, size_t size, const char** why) {
  if (shared) return memcpy((char*)handle + offset, from, size), GW_OK;
  return checked(clEnqueueWriteBuffer(copies, handle, CL_TRUE, offset, size, from, 0, NULL, NULL),
                 why);
}

static gw_code copy_out(void* context, int32_t ordinal, void* handle, size_t offset, void* to,
                        size_t size, const char** why) {
  if (shared) return memcpy(to, (char*)handle + offset, size), GW_OK;
  return checked(clEnqueueReadBuffer(copies, handle, CL_TRUE, offset, size, to, 0, NULL, NULL),
                 why);
}

static void* host_address(void* context, int32_t ordinal, void* handle) { return handle; }

static void* stream_of(void* context, int32_t ordinal) { return stream; }

static gw_code record(void* context, int32_t ordinal, void** event, const char** why) {
  TRY(checked(clEnqueueMarkerWithWaitList(stream, 0, NULL, (cl_event*)event), why));
  clFlush(stream);
  return GW_OK;
}

static int is_done(void* context, void* event) {
  cl_int state = CL_COMPLETE;  // An error is below that.
  clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL);
  return state <= CL_COMPLETE;
}

static gw_code wait_for(void* context, void* event, const char** why) {
  return checked(clWaitForEvents(1, (cl_event*)&event), why);
}

static gw_code finish(void* context, int32_t ordinal, const char** why) {
  return checked(clFinish(stream), why);
}

static void release(void* context, void* event) { clReleaseEvent(event); }

// ---- Kernels ----

// Each takes three tensors and then numbers, the first three of which are their offsets.
static const char* source =
    "#define KERNEL(name, value) kernel void name(global float* out, global float* a,"
    "    global float* b, long16 n, float2 k) {"
    "  long i = get_global_id(0); out += n.s0; a += n.s1; b += n.s2;"
    "  if (i < n.s3) out[i] = value; }\n"
    "float dot_at(global float* a, global float* b, long16 n, long i) {"
    "  float sum = 0; a += i / n.s4 * n.s6; b += i % n.s4 * n.s9;"
    "  for (long j = 0; j < n.s5; ++j) sum += a[j * n.s7] * b[j * n.s8];"
    "  return sum; }\n"
    "KERNEL(add, a[i] + k.x * (n.s4 ? b[i] : k.y))\n"
    "KERNEL(mul, a[i] * (n.s4 ? b[i] : k.y))\n"
    "KERNEL(relu, a[i] < 0 ? 0 : a[i])\n"
    "KERNEL(tan_h, tanh(a[i]))\n"
    "KERNEL(mm, dot_at(a, b, n, i))\n";

typedef struct {
  const char* name;
  cl_kernel built;
} program_entry;

static cl_int build(program_entry* entry) {
  static cl_program program;
  cl_int error = CL_SUCCESS;
  if (program == NULL) {
    cl_program made = clCreateProgramWithSource(cl, 1, &source, NULL, &error);
    if (error != CL_SUCCESS) return error;
    error = clBuildProgram(made, 1, &device, "", NULL, NULL);
    if (error != CL_SUCCESS) return clReleaseProgram(made), error;
    program = made;
  }
  if (entry->built == NULL) entry->built = clCreateKernel(program, entry->name, &error);
  return error;
}

// Queues the work for the `n.s[3]` elements of tensors[0]. Gangway orders the rest around it.
static gw_code launch(gw_kernel_call* call, program_entry* entry, const DLTensor tensors[3],
                      cl_long16 n, cl_float2 k) {
  const size_t group = 64;
  const size_t items = (n.s[3] + group - 1) / group * group;
  pthread_mutex_lock(&mutex);
  cl_int error = build(entry);
  for (cl_uint i = 0; i < 3 && error == CL_SUCCESS; ++i) {
    n.s[i] = (cl_long)(tensors[i].byte_offset / sizeof(float));
    error = shared ? clSetKernelArgSVMPointer(entry->built, i, tensors[i].data)
                   : clSetKernelArg(entry->built, i, sizeof(cl_mem), (void*)&tensors[i].data);
  }
  if (error == CL_SUCCESS) error = clSetKernelArg(entry->built, 3, sizeof(n), &n);
  if (error == CL_SUCCESS) error = clSetKernelArg(entry->built, 4, sizeof(k), &k);
  if (error == CL_SUCCESS)
    error = clEnqueueNDRangeKernel(stream, entry->built, 1, NULL, &items, &group, 0, NULL, NULL);
  pthread_mutex_unlock(&mutex);
  const char* why = NULL;
  const gw_code code = checked(error, &why);
  return code == GW_OK ? GW_OK : call->fail(call, code, why);
}

static const DLDataType kFloat32 = {kDLFloat, 32, 1};

static int64_t count_of(const DLTensor* x) {
  int64_t count = 1;
  for (int i = 0; i < x->ndim; ++i) count *= x->shape[i];
  return count;
}

// Looking moves no bytes, so a kernel declines all that it can before it asks for any.
static gw_code look(gw_kernel_call* call, size_t index, DLTensor* x) {
  TRY(call->peek(call, &call->args[index], x));
  if (memcmp(&x->dtype, &kFloat32, sizeof(kFloat32)) != 0)
    return call->decline(call, "it takes only float32");
  return count_of(x) != 0 ? GW_OK : call->decline(call, "a tensor is empty");
}

static gw_code input(gw_kernel_call* call, size_t index, DLTensor* x) {
  TRY(call->dense(call, &call->args[index], x));
  if (x->byte_offset % sizeof(float) == 0) return GW_OK;
  return call->decline(call, "a tensor is misaligned");
}

static gw_code compact_input(gw_kernel_call* call, size_t index, DLTensor* x) {
  TRY(input(call, index, x));
  int64_t stride = 1;
  for (int i = x->ndim - 1; i >= 0; stride *= x->shape[i--]) {
    if (x->shape[i] != 1 && x->strides[i] != stride)
      return call->decline(call, "it takes only compact tensors");
  }
  return GW_OK;
}

static gw_code number(gw_kernel_call* call, size_t index, float* value) {
  const gw_operand* given = &call->args[index];
  if (given->kind != GW_OPERAND_INT && given->kind != GW_OPERAND_FLOAT)
    return call->decline(call, "it takes only integers and reals as numbers");
  *value = given->kind == GW_OPERAND_INT ? (float)given->as.integer : (float)given->as.real;
  return GW_OK;
}

// For (self), (self, other) and (self, other, alpha).
static gw_code elementwise(gw_kernel_call* call, void* entry) {
  DLTensor x[3];
  cl_float2 k = {{1, 0}};
  const int binary = call->num_args > 1 && call->args[1].kind == GW_OPERAND_TENSOR;
  TRY(look(call, 0, &x[1]));
  if (binary) {
    TRY(look(call, 1, &x[2]));
    int same = x[1].ndim == x[2].ndim;
    for (int i = 0; same && i < x[1].ndim; ++i) same = x[1].shape[i] == x[2].shape[i];
    if (!same) return call->decline(call, "it takes only tensors of one shape");
  } else if (call->num_args > 1) {
    TRY(number(call, 1, &k.s[1]));
  }
  if (call->num_args > 2) TRY(number(call, 2, &k.s[0]));
  TRY(compact_input(call, 0, &x[1]));
  TRY(compact_input(call, binary ? 1 : 0, &x[2]));
  TRY(call->add_output(call, kFloat32, x[1].ndim, x[1].shape, &x[0]));
  return launch(call, entry, x, (cl_long16){{0, 0, 0, count_of(&x[0]), binary}}, k);
}

static gw_code matrix_product(gw_kernel_call* call, void* entry) {
  DLTensor x[3];
  TRY(look(call, 0, &x[1]));
  TRY(look(call, 1, &x[2]));
  if (x[1].ndim != 2 || x[2].ndim != 2 || x[1].shape[1] != x[2].shape[0])
    return call->decline(call, "the shapes do not fit");  // PyTorch has the error for that.
  TRY(input(call, 0, &x[1]));
  TRY(input(call, 1, &x[2]));
  const int64_t shape[] = {x[1].shape[0], x[2].shape[1]};
  TRY(call->add_output(call, kFloat32, 2, shape, &x[0]));
  const cl_long16 n = {{0, 0, 0, count_of(&x[0]), shape[1], x[1].shape[1], x[1].strides[0],
                        x[1].strides[1], x[2].strides[0], x[2].strides[1]}};
  return launch(call, entry, x, n, (cl_float2){{0, 0}});
}

// ---- The library ----

static program_entry entries[] = {{"add"}, {"mul"}, {"relu"}, {"tan_h"}, {"mm"}};
static gw_device_kind kind = {.name = "opencl",
                              .open = open_device,
                              .allocate = allocate,
                              .free = free_memory,
                              .copy_in = copy_in,
                              .copy_out = copy_out,
                              .stream = stream_of,
                              .record = record,
                              .is_done = is_done,
                              .wait = wait_for,
                              .finish = finish,
                              .release = release};

static void choose_memory(void) {
  const char* setting = getenv("GANGWAY_OPENCL_SHARED");
  shared = setting != NULL && strcmp(setting, "1") == 0;
  if (shared) kind.host_address = host_address;
}

const gw_kernel_library* gw_get_kernels(void) {
  static const gw_kernel kernels[] = {
      {"aten::add.Tensor", elementwise, &entries[0], .device = "opencl"},
      {"aten::mul.Tensor", elementwise, &entries[1], .device = "opencl"},
      {"aten::relu", elementwise, &entries[2], .device = "opencl"},
      {"aten::tanh", elementwise, &entries[3], .device = "opencl"},
      {"aten::mm", matrix_product, &entries[4], .device = "opencl"}};
  static const gw_kernel_library library = {.abi_version = GW_KERNEL_ABI_VERSION,
                                            .kernels = kernels,
                                            .num_kernels = sizeof(kernels) / sizeof(*kernels),
                                            .devices = &kind,
                                            .num_devices = 1};
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, choose_memory);
  return &library;
}
