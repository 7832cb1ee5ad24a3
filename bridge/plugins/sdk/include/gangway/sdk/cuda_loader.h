// Finds CUDA's entry points in the driver that Gangway uses, real or simulated. It needs no CUDA
// header or library.
#ifndef GANGWAY_SDK_CUDA_LOADER_H_
#define GANGWAY_SDK_CUDA_LOADER_H_

#include <cstdint>

#include "gangway/sdk/error.h"

namespace gangway::sdk {

class CudaLoader {
 public:
  // Takes gw_create_args::cuda_get_proc_address. With null it finds nothing.
  explicit CudaLoader(void* get_proc_address)
      : get_proc_address_(reinterpret_cast<GetProcAddress*>(get_proc_address)) {}

  // Sets `function` to the entry point with CUDA 12.0's signature, or to null.
  template <typename Function>
  bool Find(const char* name, Function*& function) const {
    constexpr int kCuda12 = 12000;
    constexpr uint64_t kLegacyStream = 1;  // CU_GET_PROC_ADDRESS_LEGACY_STREAM
    void* address = nullptr;
    if (get_proc_address_ != nullptr &&
        get_proc_address_(name, &address, kCuda12, kLegacyStream, nullptr) != 0) {
      address = nullptr;
    }
    function = reinterpret_cast<Function*>(address);
    return function != nullptr;
  }

  // The same, but fails if there is none.
  template <typename Function>
  void Need(const char* name, Function*& function) const {
    if (!Find(name, function))
      Fail(GW_UNAVAILABLE, "the CUDA driver lacks ", name, ". Install one for CUDA 12 or later.");
  }

 private:
  using GetProcAddress = int(const char* name, void** address, int version, uint64_t flags,
                             int* outcome);

  GetProcAddress* get_proc_address_;
};

}  // namespace gangway::sdk

#endif  // GANGWAY_SDK_CUDA_LOADER_H_
