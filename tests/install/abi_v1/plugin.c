// A plugin from the day of the first release, built against the headers of that day. Neither it nor
// they may change: every later Gangway must load it and run its op.
#include <stdlib.h>
#include <string.h>

#include "gangway/plugin_abi.h"

enum { kMaxRank = 4 };

struct gw_handle {
  int references;
  gw_memory memory;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
};

struct gw_op {
  const char* name;
};

static const gw_op kAdd = {"v1.Add"};
static const DLDataType kDtypes[] = {{kDLFloat, 32, 1}, {kDLInt, 32, 1}};
static const DLDevice kHost = {kDLCPU, 0};
static const char* const kHostName = "host";

static gw_code Fail(gw_error* error, gw_code code, const char* message) {
  error->set(error, message);
  return code;
}

static gw_code Create(const gw_create_args* args, gw_legacy** legacy, gw_legacy_info* info,
                      gw_error* error) {
  if (args->struct_size < sizeof(*args) || info->struct_size < sizeof(*info))
    return Fail(error, GW_INTERNAL, "a struct has shrunk");
  if (args->num_options != 0) return Fail(error, GW_INVALID_ARGUMENT, "there are no options");
  *legacy = NULL;
  info->flags = GW_LEGACY_READ_ONLY;
  info->alignment = 1;
  info->dtypes = kDtypes;
  info->num_dtypes = 2;
  info->devices = &kHost;
  info->device_names = &kHostName;
  info->num_devices = 1;
  info->max_rank = kMaxRank;
  return GW_OK;
}

static void Destroy(gw_legacy* legacy) { (void)legacy; }

static gw_code Wrap(gw_legacy* legacy, const gw_memory* memory, gw_handle** out, gw_error* error) {
  (void)legacy;
  gw_handle* handle = calloc(1, sizeof(*handle));
  if (handle == NULL) return Fail(error, GW_RESOURCE_EXHAUSTED, "out of memory");
  handle->references = 1;
  handle->memory = *memory;
  handle->memory.tensor.shape = handle->shape;
  handle->memory.tensor.strides = handle->strides;
  for (int32_t i = 0; i < memory->tensor.ndim; ++i) {
    handle->shape[i] = memory->tensor.shape[i];
    handle->strides[i] = memory->tensor.strides[i];
  }
  *out = handle;
  return GW_OK;
}

static gw_handle* Retain(gw_legacy* legacy, gw_handle* handle) {
  (void)legacy;
  __atomic_add_fetch(&handle->references, 1, __ATOMIC_RELAXED);
  return handle;
}

static void Drop(void* reference) {
  gw_handle* handle = reference;
  if (__atomic_sub_fetch(&handle->references, 1, __ATOMIC_ACQ_REL) != 0) return;
  handle->memory.owner.drop(handle->memory.owner.context);
  free(handle);
}

static void Release(gw_legacy* legacy, gw_handle* handle) {
  (void)legacy;
  Drop(handle);
}

static gw_code Inspect(gw_legacy* legacy, gw_handle* handle, gw_tensor_info* info,
                       gw_error* error) {
  (void)legacy, (void)error;
  info->form = GW_FORM_DENSE;
  info->dtype = handle->memory.tensor.dtype;
  info->device = kHost;
  info->rank = handle->memory.tensor.ndim;
  for (int32_t i = 0; i < info->rank && i < info->shape_capacity; ++i)
    info->shape[i] = handle->shape[i];
  info->storage_id = (uintptr_t)handle->memory.tensor.data;
  return GW_OK;
}

static gw_code View(gw_legacy* legacy, gw_handle* handle, gw_memory* memory, gw_error* error) {
  (void)error;
  const DLTensor room = memory->tensor;
  memory->tensor = handle->memory.tensor;
  memory->tensor.shape = room.shape;
  memory->tensor.strides = room.strides;
  for (int32_t i = 0; i < memory->tensor.ndim; ++i) {
    room.shape[i] = handle->shape[i];
    room.strides[i] = handle->strides[i];
  }
  memory->allocation_size = handle->memory.allocation_size;
  memory->flags = handle->memory.flags;
  memory->owner = (gw_owner){Retain(legacy, handle), Drop};
  return GW_OK;
}

static gw_code FindOp(gw_legacy* legacy, const char* name, const gw_op** op, uint32_t* flags,
                      gw_error* error) {
  (void)legacy;
  if (strcmp(name, kAdd.name) != 0) return Fail(error, GW_NOT_FOUND, "there is only v1.Add");
  *op = &kAdd;
  *flags = 0;
  return GW_OK;
}

static void ListOps(gw_legacy* legacy, gw_bytes_sink* sink) {
  (void)legacy;
  sink->add(sink, (gw_bytes){kAdd.name, strlen(kAdd.name)});
}

// Null unless the value is a float32 vector.
static const DLTensor* AsVector(const gw_value* value) {
  if (value->kind != GW_VALUE_TENSOR) return NULL;
  const DLTensor* tensor = &value->as.tensor.handle->memory.tensor;
  return tensor->ndim == 1 && tensor->dtype.code == kDLFloat ? tensor : NULL;
}

static float Element(const DLTensor* vector, int64_t index) {
  return ((const float*)((const char*)vector->data + vector->byte_offset))[index];
}

static gw_code Execute(gw_legacy* legacy, const gw_call* call, gw_result_sink* results,
                       gw_error* error) {
  const DLTensor* a = call->num_args == 2 ? AsVector(&call->args[0]) : NULL;
  const DLTensor* b = call->num_args == 2 ? AsVector(&call->args[1]) : NULL;
  if (call->op != &kAdd || a == NULL || b == NULL || a->shape[0] != b->shape[0])
    return Fail(error, GW_INVALID_ARGUMENT, "it takes two float32 vectors of one size");
  float* sums = calloc((size_t)a->shape[0] + 1, sizeof(float));
  if (sums == NULL) return Fail(error, GW_RESOURCE_EXHAUSTED, "out of memory");
  for (int64_t i = 0; i < a->shape[0]; ++i) sums[i] = Element(a, i) + Element(b, i);

  gw_memory memory = {sizeof(memory), *a, (size_t)a->shape[0] * sizeof(float), 0, {sums, free}};
  memory.tensor.data = sums;
  memory.tensor.byte_offset = 0;
  gw_value result = {.kind = GW_VALUE_TENSOR};
  const gw_code code = Wrap(legacy, &memory, &result.as.tensor.handle, error);
  if (code == GW_OK) {
    results->set(results, &result, 1);
  } else {
    free(sums);
  }
  return code;
}

const gw_plugin* gw_get_plugin(void) {
  static const gw_plugin kTable = {
      .struct_size = sizeof(gw_plugin),
      .abi_version = GW_PLUGIN_ABI_VERSION,
      .name = "abi_v1",
      .op_prefix = "v1.",
      .create = Create,
      .destroy = Destroy,
      .wrap = Wrap,
      .inspect = Inspect,
      .view = View,
      .retain = Retain,
      .release = Release,
      .find_op = FindOp,
      .list_ops = ListOps,
      .execute = Execute,
  };
  return &kTable;
}
