// The least that a device needs. Put your driver's calls in place of malloc, free and memcpy.
#include <gangway/kernel_abi.h>
#include <stdlib.h>
#include <string.h>

static gw_code allocate(void* context, int32_t ordinal, size_t size, void** handle,
                        const char** why) {
  *handle = malloc(size);  // Null is out of memory.
  return GW_OK;
}

static void release(void* context, int32_t ordinal, void* handle) { free(handle); }

static gw_code copy_in(void* context, int32_t ordinal, void* handle, size_t offset,
                       const void* from, size_t size, const char** why) {
  memcpy((char*)handle + offset, from, size);
  return GW_OK;
}

static gw_code copy_out(void* context, int32_t ordinal, void* handle, size_t offset, void* to,
                        size_t size, const char** why) {
  memcpy(to, (char*)handle + offset, size);
  return GW_OK;
}

const gw_kernel_library* gw_get_kernels(void) {
  static const gw_device_kind npu = {.name = "npu",
                                     .allocate = allocate,
                                     .free = release,
                                     .copy_in = copy_in,
                                     .copy_out = copy_out};
  static const gw_kernel_library library = {
      .abi_version = GW_KERNEL_ABI_VERSION, .devices = &npu, .num_devices = 1};
  return &library;
}
