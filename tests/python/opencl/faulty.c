// The OpenCL example, with calls that fail when asked, and with the flaw that GANGWAY_FLAW names.
#include <gangway/kernel_abi.h>

#define gw_get_kernels sound_kernels
#include "examples/opencl/opencl.c"  // NOLINT(bugprone-suspicious-include)
#undef gw_get_kernels

GW_EXPORT int calls_until_failure = -1;
GW_EXPORT int waits_may_fail = 1;
GW_EXPORT int live_objects = 0;

static gw_code may_fail(const char** why) {
  *why = "as planned";
  return __atomic_fetch_sub(&calls_until_failure, 1, __ATOMIC_SEQ_CST) == 0 ? GW_INTERNAL : GW_OK;
}

static void count(int change) { __atomic_add_fetch(&live_objects, change, __ATOMIC_SEQ_CST); }

static int has_flaw(const char* name) {
  const char* flaw = getenv("GANGWAY_FLAW");
  return flaw != NULL && strcmp(flaw, name) == 0;
}

static gw_code faulty_allocate(void* context, int32_t ordinal, size_t size, void** handle,
                               const char** why) {
  TRY(may_fail(why));
  if (has_flaw("crash") && size > INT32_MAX) abort();
  TRY(allocate(context, ordinal, size, handle, why));
  count(*handle != NULL);
  return GW_OK;
}

static void faulty_free(void* context, int32_t ordinal, void* handle) {
  count(-1);
  free_memory(context, ordinal, handle);
}

static gw_code faulty_copy_in(void* context, int32_t ordinal, void* handle, size_t offset,
                              const void* from, size_t size, const char** why) {
  TRY(may_fail(why));
  return copy_in(context, ordinal, handle, has_flaw("offset") ? 0 : offset, from, size, why);
}

static gw_code faulty_copy_out(void* context, int32_t ordinal, void* handle, size_t offset,
                               void* to, size_t size, const char** why) {
  TRY(may_fail(why));
  return copy_out(context, ordinal, handle, offset, to, size, why);
}

static gw_code faulty_record(void* context, int32_t ordinal, void** event, const char** why) {
  TRY(may_fail(why));
  TRY(record(context, ordinal, event, why));
  count(1);
  return GW_OK;
}

static void faulty_release(void* context, void* event) {
  count(-1);
  release(context, event);
}

static gw_code faulty_wait(void* context, void* event, const char** why) {
  if (waits_may_fail) TRY(may_fail(why));
  return wait_for(context, event, why);
}

static gw_code faulty_finish(void* context, int32_t ordinal, const char** why) {
  if (waits_may_fail) TRY(may_fail(why));
  return finish(context, ordinal, why);
}

static gw_code faulty_add(gw_kernel_call* call, void* entry) {
  const char* why = NULL;
  TRY(elementwise(call, entry));
  return may_fail(&why) == GW_OK ? GW_OK : call->fail(call, GW_INTERNAL, why);
}

GW_EXPORT const gw_kernel_library* gw_get_kernels(void) {
  static const gw_kernel add = {"aten::add.Tensor", faulty_add, &entries[0], .device = "opencl"};
  static const gw_kernel_library library = {.abi_version = GW_KERNEL_ABI_VERSION,
                                            .kernels = &add,
                                            .num_kernels = 1,
                                            .devices = &kind,
                                            .num_devices = 1};
  sound_kernels();
  kind.allocate = faulty_allocate;
  kind.free = faulty_free;
  kind.copy_in = faulty_copy_in;
  kind.copy_out = faulty_copy_out;
  kind.record = faulty_record;
  kind.release = faulty_release;
  kind.wait = faulty_wait;
  kind.finish = faulty_finish;
  return &library;
}
