// Every call of the runtime API, as one that fails by name. The other files override those that the
// front has. Left to NVIDIA's runtime, the rest would fail with no word of which they were.
int gw_cudart_lacks(const char* name);

#define GW_RUNTIME_CALL(name) \
  __attribute__((weak)) int name(void) { return gw_cudart_lacks(#name); }
#include "runtime_calls.inc"
