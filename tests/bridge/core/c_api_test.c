// Tests the C API from C99. Usage: c_api_test PLUGIN_LIBRARY ADD_OP.
#include "gangway/c_api.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gangway/plugin_abi.h"

static int checks = 0;
static int failures = 0;

static void Check(int holds, const char* what, int line) {
  ++checks;
  if (holds) return;
  ++failures;
  fprintf(stderr, "c_api_test.c:%d: %s\n", line, what);
}

static void Ok(gw_status* status, int line) {
  Check(status == NULL, gw_status_message(status), line);
  if (status != NULL) exit(1);
}

static void Fails(gw_status* status, gw_code code, const char* part, int line) {
  const char* message = status != NULL ? gw_status_message(status) : "it succeeded";
  Check(gw_status_code(status) == code && strstr(message, part) != NULL, message, line);
  gw_status_free(status);
}

#define CHECK(condition) Check((condition) != 0, #condition, __LINE__)
#define OK(call) Ok(call, __LINE__)
#define FAILS(call, code, part) Fails(call, code, part, __LINE__)

// Four floats on a 64-byte boundary, and a count of their deleter's calls.
typedef struct Source {
  float room[20];
  float* data;
  int64_t shape[1];
  int deleted;
  DLManagedTensorVersioned managed;
} Source;

static void CountDeletion(DLManagedTensorVersioned* managed) {
  ++((Source*)managed->manager_ctx)->deleted;
}

static DLManagedTensorVersioned* Describe(Source* source) {
  memset(source, 0, sizeof(*source));
  source->data = (float*)((char*)source->room + (64 - (uintptr_t)source->room % 64) % 64);
  for (int i = 0; i < 4; ++i) source->data[i] = (float)i + 1;
  source->shape[0] = 4;
  source->managed = (DLManagedTensorVersioned){
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = source,
      .deleter = CountDeletion,
      .dl_tensor = {.data = source->data,
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = {kDLFloat, 32, 1},
                    .shape = source->shape},
  };
  return &source->managed;
}

static void TestExecuteOnSharedMemory(gw_runtime* runtime, const char* add) {
  Source source;
  gw_tensor* x = NULL;
  OK(gw_tensor_from_dlpack(runtime, Describe(&source), NULL, &x));
  const gw_operand args[] = {{NULL, GW_OPERAND_TENSOR, {.tensor = x}},
                             {NULL, GW_OPERAND_TENSOR, {.tensor = x}}};
  gw_results* results = NULL;
  gw_tensor* sum = NULL;
  OK(gw_execute(runtime, add, args, 2, NULL, &results));
  OK(gw_results_tensor(results, 0, &sum));
  gw_tensor_release(x);

  const gw_operand* values = NULL;
  size_t count = 0;
  OK(gw_results_wait(results, &values, &count));
  CHECK(count == 1 && values[0].kind == GW_OPERAND_TENSOR);
  gw_tensor_description description;
  OK(gw_tensor_wait(values[0].as.tensor, &description));
  CHECK(strcmp(description.dtype_name, "float32") == 0 && description.dtype.bits == 32);
  CHECK(description.rank == 1 && description.shape[0] == 4 &&
        description.device.device_type == kDLCPU);
  gw_results_release(results);
  OK(gw_runtime_synchronize(runtime));
  CHECK(source.deleted == 1);

  DLManagedTensorVersioned* exported = NULL;
  OK(gw_tensor_to_dlpack(runtime, sum, NULL, &exported));
  gw_tensor_release(sum);
  const float* sums = exported->dl_tensor.data;
  CHECK(sums[0] == 2 && sums[1] == 4 && sums[2] == 6 && sums[3] == 8);
  exported->deleter(exported);

  char* json = NULL;
  OK(gw_runtime_report(runtime, &json));
  CHECK(strstr(json, "\"fallback_ops\":1,") != NULL && strstr(json, "\"copies\":[]") != NULL);
  free(json);
}

static void TestBoundOp(gw_runtime* runtime, const char* add) {
  gw_bound_op* op = NULL;
  const gw_operand nameless = {NULL, GW_OPERAND_INT, {.integer = 1}};
  FAILS(gw_bind(runtime, "no such op", NULL, 0, NULL, &op), GW_NOT_FOUND, "cannot bind");
  FAILS(gw_bind(runtime, add, &nameless, 1, NULL, &op), GW_INVALID_ARGUMENT, "name");
  OK(gw_bind(runtime, add, NULL, 0, NULL, &op));
  Source source;
  gw_tensor* x = NULL;
  OK(gw_tensor_from_dlpack(runtime, Describe(&source), NULL, &x));
  for (int i = 0; i < 3; ++i) {
    const gw_operand args[] = {{NULL, GW_OPERAND_TENSOR, {.tensor = x}},
                               {NULL, GW_OPERAND_TENSOR, {.tensor = x}}};
    gw_results* results = NULL;
    OK(gw_bound_op_execute(op, args, 2, &results));
    gw_tensor_release(x);
    OK(gw_results_tensor(results, 0, &x));
    gw_results_release(results);
  }
  gw_bound_op_release(op);
  DLManagedTensorVersioned* exported = NULL;
  OK(gw_tensor_to_dlpack(runtime, x, NULL, &exported));
  gw_tensor_release(x);
  CHECK(((const float*)exported->dl_tensor.data)[3] == 32);
  exported->deleter(exported);
  OK(gw_runtime_synchronize(runtime));
  CHECK(source.deleted == 1);
}

static void TestLegacyRoundTrip(gw_runtime* runtime, const gw_plugin* table) {
  const char* plugin = table->name;
  Source source;
  Describe(&source)->dl_tensor.dtype.code = kDLInt;
  gw_tensor* ours = NULL;
  OK(gw_tensor_from_dlpack(runtime, &source.managed, NULL, &ours));
  void* first = NULL;
  void* again = NULL;
  OK(gw_tensor_borrow_legacy(runtime, ours, plugin, &first));
  for (int i = 0; i < 3; ++i) {
    OK(gw_tensor_borrow_legacy(runtime, ours, plugin, &again));
    CHECK(again == first);
  }

  // Generated code would take its own reference with the framework's C API. This test includes no
  // framework, so it asks the plugin, whose `retain` needs no runtime.
  void* owned = table->retain(NULL, first);
  gw_tensor_release(ours);
  CHECK(source.deleted == 0);
  gw_tensor* created = NULL;
  FAILS(gw_tensor_from_legacy(runtime, "absent", owned, &created), GW_NOT_FOUND, "not loaded");
  OK(gw_tensor_from_legacy(runtime, plugin, owned, &created));
  gw_tensor_description description;
  OK(gw_tensor_wait(created, &description));
  CHECK(description.dtype.code == kDLInt && description.dtype.bits == 32);
  OK(gw_tensor_borrow_legacy(runtime, created, plugin, &again));
  CHECK(again == owned);

  DLManagedTensorVersioned* exported = NULL;
  OK(gw_tensor_to_dlpack(runtime, created, NULL, &exported));
  CHECK(exported->dl_tensor.data == source.data);
  exported->deleter(exported);
  gw_tensor_release(created);
  CHECK(source.deleted == 1);
}

// A misaligned tensor has to be copied, so each borrow must see what its owner has written since.
static void TestBorrowOfACopy(gw_runtime* runtime, const gw_plugin* table) {
  Source source;
  Describe(&source)->dl_tensor.byte_offset = 1;
  source.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  gw_tensor* ours = NULL;
  OK(gw_tensor_from_dlpack(runtime, &source.managed, NULL, &ours));
  for (int round = 0; round < 2; ++round) {
    const float written = 42.0F + (float)round;
    memcpy((char*)source.data + 1, &written, sizeof(written));
    void* borrowed = NULL;
    gw_tensor* created = NULL;
    DLManagedTensorVersioned* seen = NULL;
    OK(gw_tensor_borrow_legacy(runtime, ours, table->name, &borrowed));
    OK(gw_tensor_from_legacy(runtime, table->name, table->retain(NULL, borrowed), &created));
    OK(gw_tensor_to_dlpack(runtime, created, NULL, &seen));
    CHECK(*(const float*)seen->dl_tensor.data == written);
    seen->deleter(seen);
    gw_tensor_release(created);
  }
  gw_tensor_release(ours);
  if (strcmp(table->name, "tensorflow") == 0) return;  // it writes nothing

  void* borrowed = NULL;
  source.managed.flags = 0;
  OK(gw_tensor_from_dlpack(runtime, &source.managed, NULL, &ours));
  FAILS(gw_tensor_borrow_legacy(runtime, ours, table->name, &borrowed), GW_FAILED_PRECONDITION,
        "would be lost");
  gw_tensor_release(ours);
}

static void TestEveryKindOfResult(gw_runtime* runtime) {
  Source source;
  gw_tensor* x = NULL;
  OK(gw_tensor_from_dlpack(runtime, Describe(&source), NULL, &x));
  const gw_operand args[] = {{"parts", GW_OPERAND_INT, {.integer = 2}},
                             {NULL, GW_OPERAND_TENSOR, {.tensor = x}}};
  gw_results* results = NULL;
  const gw_operand* values = NULL;
  size_t count = 0;
  OK(gw_execute(runtime, "ref.Split", args, 2, NULL, &results));
  OK(gw_results_wait(results, &values, &count));
  CHECK(count == 1 && values[0].kind == GW_OPERAND_LIST && values[0].as.list.size == 2);
  CHECK(values[0].as.list.items[1].kind == GW_OPERAND_TENSOR);
  gw_results_release(results);
  gw_tensor_release(x);

  OK(gw_execute(runtime, "ref.Counter", NULL, 0, NULL, &results));
  OK(gw_results_wait(results, &values, &count));
  CHECK(count == 1 && values[0].kind == GW_OPERAND_INT);
  gw_results_release(results);
  OK(gw_runtime_synchronize(runtime));
  CHECK(source.deleted == 1);
}

static void TestBadInput(gw_runtime* runtime, const char* add) {
  gw_results* results = NULL;
  gw_tensor* tensor = NULL;
  OK(gw_execute(runtime, "no.Such", NULL, 0, NULL, &results));
  OK(gw_results_tensor(results, 0, &tensor));
  FAILS(gw_results_wait(results, NULL, NULL), GW_NOT_FOUND, "no.Such");
  FAILS(gw_tensor_wait(tensor, NULL), GW_NOT_FOUND, "no.Such");
  gw_tensor_release(tensor);
  gw_results_release(results);

  gw_operand bad = {NULL, GW_OPERAND_TENSOR, {.tensor = NULL}};
  FAILS(gw_execute(runtime, add, &bad, 1, NULL, &results), GW_INVALID_ARGUMENT, "argument 0");
  CHECK(results == NULL);
  bad = (gw_operand){NULL, GW_OPERAND_LIST, {.list = {&bad, 1}}};
  FAILS(gw_execute(runtime, add, &bad, 1, NULL, &results), GW_INVALID_ARGUMENT, "nest");
  bad.kind = 77;
  FAILS(gw_execute(runtime, add, &bad, 1, NULL, &results), GW_INVALID_ARGUMENT, "77");
  FAILS(gw_execute(runtime, add, NULL, 1, NULL, &results), GW_INVALID_ARGUMENT, "null");
  FAILS(gw_runtime_load_plugin(runtime, "absent", NULL), GW_NOT_FOUND, "absent");
  void* stream = NULL;
  FAILS(gw_runtime_stream(runtime, 0, &stream), GW_NOT_FOUND, "no GPU");

  Source source;
  FAILS(gw_tensor_from_dlpack(NULL, Describe(&source), NULL, &tensor), GW_INVALID_ARGUMENT, "null");
  CHECK(source.deleted == 1 && tensor == NULL);
}

static void TestOptions(void) {
  gw_runtime_options options = {.struct_size = sizeof(options), .trace_path = "."};
  gw_runtime* runtime = NULL;
  FAILS(gw_runtime_create(&options, &runtime), GW_FAILED_PRECONDITION, "cannot write the trace");
  // A caller that was built before the field existed.
  options.struct_size = offsetof(gw_runtime_options, max_pending_ops);
  OK(gw_runtime_create(&options, &runtime));
  gw_runtime_destroy(runtime);

  struct {
    gw_runtime_options known;
    size_t later;
  } grown = {{.struct_size = sizeof(grown)}, 0};
  OK(gw_runtime_create(&grown.known, &runtime));
  gw_runtime_destroy(runtime);
  grown.later = 1;
  FAILS(gw_runtime_create(&grown.known, &runtime), GW_INVALID_ARGUMENT, "a later Gangway");
  grown.known.struct_size = 0;
  FAILS(gw_runtime_create(&grown.known, &runtime), GW_INVALID_ARGUMENT, "struct_size is 0");
  options = (gw_runtime_options){.struct_size = sizeof(options), .forbidden = 1U << 20};
  FAILS(gw_runtime_create(&options, &runtime), GW_INVALID_ARGUMENT, "GW_FORBID_*");
}

static void CountError(void* count, const gw_status* error) {
  *(int*)count += strstr(gw_status_message(error), "ref.AddInPlace") != NULL;
}

static void TestUnheardFailures(const char* library) {
  int errors = 0;
  const gw_runtime_options options = {.struct_size = sizeof(options),
                                      .max_pending_bytes = 1,
                                      .on_error = CountError,
                                      .handler_context = &errors};
  gw_runtime* runtime = NULL;
  OK(gw_runtime_create(&options, &runtime));
  OK(gw_runtime_load_plugin(runtime, library, NULL));
  Source source;
  Describe(&source)->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  gw_tensor* x = NULL;
  OK(gw_tensor_from_dlpack(runtime, &source.managed, NULL, &x));
  const gw_operand args[] = {{NULL, GW_OPERAND_TENSOR, {.tensor = x}},
                             {NULL, GW_OPERAND_TENSOR, {.tensor = x}}};
  for (int i = 0; i < 2; ++i) {
    gw_results* results = NULL;
    OK(gw_execute(runtime, "ref.AddInPlace", args, 2, NULL, &results));
    gw_results_release(results);
    if (i == 0) FAILS(gw_runtime_synchronize(runtime), GW_FAILED_PRECONDITION, "read-only");
  }
  gw_tensor_release(x);
  CHECK(errors == 0);
  gw_runtime_destroy(runtime);
  CHECK(errors == 1);
}

static void TestCopyOptions(gw_runtime* runtime) {
  Source source;
  gw_tensor* x = NULL;
  gw_call_options options = {.struct_size = sizeof(options), .copy = 9};
  FAILS(gw_tensor_from_dlpack(runtime, Describe(&source), &options, &x), GW_INVALID_ARGUMENT,
        "GW_COPY_*");
  CHECK(source.deleted == 1);

  options.copy = GW_COPY_ALWAYS;
  OK(gw_tensor_from_dlpack(runtime, Describe(&source), &options, &x));
  CHECK(source.deleted == 1);
  gw_tensor_release(x);

  OK(gw_tensor_from_dlpack(runtime, Describe(&source), NULL, &x));
  DLManagedTensorVersioned* exported = NULL;
  OK(gw_tensor_to_dlpack(runtime, x, &options, &exported));
  CHECK(exported->dl_tensor.data != source.data && ((float*)exported->dl_tensor.data)[3] == 4);
  exported->deleter(exported);
  options.device = &(DLDevice){kDLCUDA, 0};
  FAILS(gw_tensor_to_dlpack(runtime, x, &options, &exported), GW_NOT_FOUND, "gpu:0");
  gw_tensor_release(x);
}

static void TestPolicyAndSettings(const char* plugin) {
  const char* allowed = "ref.Counter";
  const gw_runtime_options options = {.struct_size = sizeof(options),
                                      .forbidden = GW_FORBID_FALLBACK,
                                      .fallback_ops = &allowed,
                                      .num_fallback_ops = 1};
  gw_runtime* runtime = NULL;
  OK(gw_runtime_create(&options, &runtime));
  const char* key = "colour";
  const char* value = "red";
  gw_plugin_options settings = {sizeof(settings), NULL, &key, &value, 1};
  FAILS(gw_runtime_load_plugin(runtime, plugin, &settings), GW_INVALID_ARGUMENT, "colour");
  value = NULL;
  FAILS(gw_runtime_load_plugin(runtime, plugin, &settings), GW_INVALID_ARGUMENT, "null string");
  OK(gw_runtime_load_plugin(runtime, plugin, NULL));

  gw_results* results = NULL;
  OK(gw_execute(runtime, allowed, NULL, 0, NULL, &results));
  OK(gw_results_wait(results, NULL, NULL));
  CHECK(!gw_results_cancel(results) && !gw_results_cancel(NULL));
  gw_results_release(results);
  OK(gw_execute(runtime, "ref.Sum", NULL, 0, NULL, &results));
  FAILS(gw_results_wait(results, NULL, NULL), GW_FAILED_PRECONDITION,
        "forbids its fallback. Add a kernel, or add it to gw_runtime_options.fallback_ops.");
  gw_results_release(results);
  gw_runtime_destroy(runtime);
}

// Stateful ops run in turn, so the newest of many is soon one that has not started.
static void TestCancel(gw_runtime* runtime) {
  int cancelled = 0;
  for (int i = 0; i < 100000 && !cancelled; ++i) {
    gw_results* results = NULL;
    gw_status_free(gw_execute(runtime, "ref.Counter", NULL, 0, NULL, &results));
    cancelled = gw_results_cancel(results);
    if (cancelled) FAILS(gw_results_wait(results, NULL, NULL), GW_CANCELLED, "ref.Counter");
    gw_results_release(results);
  }
  CHECK(cancelled);
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  gw_runtime* runtime = NULL;
  OK(gw_runtime_create(NULL, &runtime));
  OK(gw_runtime_load_plugin(runtime, argv[1], NULL));
  TestExecuteOnSharedMemory(runtime, argv[2]);
  const gw_plugin* (*get_plugin)(void) = NULL;
  *(void**)&get_plugin = dlsym(dlopen(argv[1], RTLD_NOW), "gw_get_plugin");
  TestBoundOp(runtime, argv[2]);
  TestLegacyRoundTrip(runtime, get_plugin());
  TestBorrowOfACopy(runtime, get_plugin());
  if (strcmp(get_plugin()->name, "reference") == 0) {
    TestEveryKindOfResult(runtime);
    TestPolicyAndSettings(argv[1]);
    TestCancel(runtime);
    TestUnheardFailures(argv[1]);
  }
  TestCopyOptions(runtime);
  TestBadInput(runtime, argv[2]);
  TestOptions();
  gw_runtime_destroy(runtime);
  printf("%d of %d checks held\n", checks - failures, checks);
  return failures != 0;
}
