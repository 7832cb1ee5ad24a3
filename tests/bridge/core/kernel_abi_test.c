// A kernel, a tensor type, its conversions and a device, added from C99.
#include "gangway/kernel_abi.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void Require(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "kernel_abi_test.c:%d: %s\n", line, what);
  exit(1);
}

static void Ends(gw_status* status, const char* part, int line) {
  const char* message = status != NULL ? gw_status_message(status) : "it succeeded";
  Require(part != NULL ? strstr(message, part) != NULL : status == NULL, message, line);
  gw_status_free(status);
}

#define REQUIRE(condition) Require((condition) != 0, #condition, __LINE__)
#define OK(call) Ends(call, NULL, __LINE__)
#define FAILS(call, part) Ends(call, part, __LINE__)

// The type: two floats, which are someone else's.
typedef struct Pair {
  float* values;
} Pair;

static int live_pairs = 0;

static Pair* NewPair(float* values) {
  Pair* pair = malloc(sizeof(Pair));
  pair->values = values;
  __atomic_add_fetch(&live_pairs, 1, __ATOMIC_SEQ_CST);
  return pair;
}

static void ReleasePair(void* pair) {
  __atomic_sub_fetch(&live_pairs, 1, __ATOMIC_SEQ_CST);
  free(pair);
}

static size_t BuffersOfPair(void* pair, gw_buffer buffers[GW_MAX_BUFFERS]) {
  buffers[0] = (gw_buffer){((Pair*)pair)->values, 2 * sizeof(float)};
  return 1;
}

static gw_code ToPair(void* context, const DLTensor* dense, void** object, const char** why) {
  (void)context;
  *why = "a pair has two elements";
  if (dense->ndim != 1 || dense->shape[0] != 2) return GW_INVALID_ARGUMENT;
  *object = NewPair(dense->data);
  return GW_OK;
}

static gw_code FromPair(void* context, void* object, DLTensor* dense, const char** why) {
  (void)context, (void)why;
  dense->data = ((Pair*)object)->values;
  return GW_OK;
}

// ref.Add, but too large by what `context` points to.
static gw_code Add(gw_kernel_call* call, void* context) {
  DLTensor seen;
  DLTensor sum;
  void* pairs[2];
  gw_code code = call->peek(call, &call->args[0], &seen);
  if (code == GW_OK && seen.shape[0] != 2) return call->decline(call, "it takes only pairs");
  for (int i = 0; i < 2 && code == GW_OK; ++i)
    code = call->object(call, &call->args[i], "pair", &pairs[i]);
  if (code == GW_OK) code = call->add_output(call, seen.dtype, 1, seen.shape, &sum);
  for (int i = 0; i < 2 && code == GW_OK; ++i) {
    ((float*)sum.data)[i] =
        ((Pair*)pairs[0])->values[i] + ((Pair*)pairs[1])->values[i] + *(float*)context;
  }
  return code;
}

// Runs an op on `x` and `x`, and gives its result's second element.
static float Second(gw_runtime* runtime, const char* op, gw_tensor* x) {
  const gw_operand operand = {NULL, GW_OPERAND_TENSOR, {.tensor = x}};
  const gw_operand args[] = {operand, operand};
  gw_results* results = NULL;
  gw_tensor* result = NULL;
  gw_tensor* converted = NULL;
  void* pair = NULL;
  OK(gw_execute(runtime, op, args, 2, NULL, &results));
  OK(gw_results_tensor(results, 0, &result));
  OK(gw_tensor_to_object(runtime, result, "pair", NULL, &converted, &pair));
  const float second = ((Pair*)pair)->values[1];
  gw_tensor_release(converted);
  gw_tensor_release(result);
  gw_results_release(results);
  return second;
}

static void Test(uint64_t verify) {
  static float error = 0.5F;
  static const gw_tensor_type type = {"pair", ReleasePair, BuffersOfPair,  NULL,
                                      0,      0,           GW_TYPE_COMPACT};
  static const gw_conversion conversions[] = {{"to_pair", "pair", 0, ToPair, NULL, NULL},
                                              {"from_pair", "pair", 0, NULL, FromPair, NULL}};
  gw_kernel kernel = {"ref.Ad", Add, &error, 0, 0, NULL};
  gw_kernel_library library = {
      GW_KERNEL_ABI_VERSION + 1, &kernel, 1, &type, 1, conversions, 2, NULL, 0};
  const gw_runtime_options options = {.struct_size = sizeof(options), .verify = verify};
  gw_runtime* runtime = NULL;
  OK(gw_runtime_create(&options, &runtime));
  OK(gw_runtime_load_plugin(runtime, "reference", NULL));
  FAILS(gw_runtime_load_kernels(runtime, "absent.so"), "absent.so");
  FAILS(gw_runtime_register(runtime, &library), "version");
  library.abi_version = GW_KERNEL_ABI_VERSION;
  FAILS(gw_runtime_register(runtime, &library), "ref.Ad");
  kernel.op = "ref.Add";
  OK(gw_runtime_register(runtime, &library));

  static float values[2] __attribute__((aligned(64)));
  values[0] = 1, values[1] = 2;
  int64_t shape[] = {2};
  const DLTensor description = {.ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  gw_tensor* x = NULL;
  OK(gw_tensor_from_object(runtime, "pair", NewPair(values), &description, &x));
  REQUIRE(Second(runtime, "ref.Add", x) == (verify ? 4 : 4.5F));
  REQUIRE(Second(runtime, "ref.AddInPlace", x) == 4 && values[0] == 2);
  gw_tensor_release(x);

  char* report = NULL;
  OK(gw_runtime_report(runtime, &report));
  REQUIRE((strstr(report, "\"mismatches\":[{\"op\":\"ref.Add\"") != NULL) == (verify != 0));
  REQUIRE(verify || strstr(report, "\"copies\":[]") != NULL);
  free(report);
  gw_runtime_destroy(runtime);
  REQUIRE(live_pairs == 0);
}

static gw_code Allocate(void* live, int32_t ordinal, size_t size, void** handle, const char** why) {
  (void)ordinal, (void)why;
  __atomic_add_fetch((int*)live, 1, __ATOMIC_SEQ_CST);
  *handle = malloc(size);
  return GW_OK;
}

static void Free(void* live, int32_t ordinal, void* handle) {
  (void)ordinal;
  __atomic_sub_fetch((int*)live, 1, __ATOMIC_SEQ_CST);
  free(handle);
}

static gw_code CopyIn(void* live, int32_t ordinal, void* handle, size_t offset, const void* from,
                      size_t size, const char** why) {
  (void)live, (void)ordinal, (void)why;
  memcpy((char*)handle + offset, from, size);
  return GW_OK;
}

static gw_code CopyOut(void* live, int32_t ordinal, void* handle, size_t offset, void* to,
                       size_t size, const char** why) {
  (void)live, (void)ordinal, (void)why;
  memcpy(to, (char*)handle + offset, size);
  return GW_OK;
}

static void TestDevice(void) {
  static int live = 0;
  gw_device_kind kind = {
      .name = "npu", .context = &live, .allocate = Allocate, .free = Free, .copy_in = CopyIn};
  const gw_kernel_library library = {
      .abi_version = GW_KERNEL_ABI_VERSION, .devices = &kind, .num_devices = 1};
  gw_runtime* runtime = NULL;
  OK(gw_runtime_create(NULL, &runtime));
  OK(gw_runtime_load_plugin(runtime, "reference", NULL));
  FAILS(gw_runtime_register(runtime, &library), "lacks copy_out");
  kind.copy_out = CopyOut;
  OK(gw_runtime_register(runtime, &library));

  // The handle is the program's own, and an op that falls back writes it.
  float handle[3] = {7, 1, 2};
  int64_t shape[] = {2};
  DLManagedTensorVersioned managed = {
      .version = {1, 0},
      .dl_tensor = {handle, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, sizeof(float)}};
  OK(gw_runtime_find_device(runtime, "npu:0", &managed.dl_tensor.device));
  gw_tensor* x = NULL;
  OK(gw_tensor_from_dlpack(runtime, &managed, NULL, &x));
  const gw_operand operand = {NULL, GW_OPERAND_TENSOR, {.tensor = x}};
  const gw_operand args[] = {operand, operand};
  gw_results* results = NULL;
  OK(gw_execute(runtime, "ref.AddInPlace", args, 2, NULL, &results));
  OK(gw_runtime_synchronize(runtime));
  REQUIRE(handle[0] == 7 && handle[1] == 2 && handle[2] == 4);
  gw_results_release(results);
  gw_tensor_release(x);
  gw_runtime_destroy(runtime);
  REQUIRE(live == 0);
}

int main(void) {
  TestDevice();
  Test(0);
  Test(1);
  return 0;
}
