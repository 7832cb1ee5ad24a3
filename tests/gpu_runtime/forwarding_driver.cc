// A driver library whose entry points a test chooses, so that it can play a lesser driver.
#include <cuda.h>

extern "C" {

// The test sets it before it opens this driver.
decltype(&cuGetProcAddress_v2) gw_test_lookup = nullptr;

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  return gw_test_lookup(symbol, pfn, version, flags, status);
}

}  // extern "C"
