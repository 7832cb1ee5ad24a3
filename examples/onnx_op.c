// Runs one of ONNX's ops on this program's own memory. It needs ONNX Runtime, and nothing else.
#include <gangway/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(gw_status* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", gw_status_message(status));
  exit(1);
}

int main(void) {
  gw_runtime* runtime = NULL;
  check(gw_runtime_create(NULL, &runtime));
  check(gw_runtime_load_plugin(runtime, "onnx", NULL));

  float values[] = {1, 2, 3, 4};
  int64_t shape[] = {2, 2};
  DLManagedTensorVersioned mine = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                                   .dl_tensor = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape}};
  gw_tensor* x = NULL;
  check(gw_tensor_from_dlpack(runtime, &mine, NULL, &x));

  const gw_operand args[] = {{NULL, GW_OPERAND_TENSOR, {.tensor = x}},
                             {"axis", GW_OPERAND_INT, {.integer = 0}}};
  gw_results* results = NULL;
  gw_tensor* y = NULL;
  DLManagedTensorVersioned* theirs = NULL;
  check(gw_execute(runtime, "onnx.Softmax", args, 2, NULL, &results));
  check(gw_results_tensor(results, 0, &y));
  check(gw_tensor_to_dlpack(runtime, y, NULL, &theirs));
  const float* softmax = theirs->dl_tensor.data;
  printf("%.3f %.3f %.3f %.3f\n", softmax[0], softmax[1], softmax[2], softmax[3]);

  theirs->deleter(theirs);
  gw_tensor_release(y);
  gw_results_release(results);
  gw_tensor_release(x);
  gw_runtime_destroy(runtime);
  return 0;
}
