// The calling thread's current CUDA stream in PyTorch, which a CPU build's headers cannot name.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_CURRENT_STREAM_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_CURRENT_STREAM_H_

#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

namespace gangway::pytorch {

struct CudaStream {
  bool operator==(const CudaStream&) const = default;

  c10::Stream stream;
  void* native;  // the CUstream
};

// Only for a CUDA build.
inline CudaStream CurrentStream(c10::Device device) {
  static const auto kGetNative = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  CudaStream current = {c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device), nullptr};
  TORCH_CHECK(kGetNative(device.index(), &current.native) == 0, "there is no stream on ", device);
  return current;
}

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_CURRENT_STREAM_H_
