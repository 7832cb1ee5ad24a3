// What PyTorch asks of NVML, which comes with the driver and has to agree with it. PyTorch opens it
// by name, and calls some of it without looking whether it is there.
#include "front.h"

namespace {

// Of nvmlReturn_t. The toolkit's runtime has no nvml.h.
constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;
constexpr int kUnknown = 999;

int ToNvml(CUresult result) { return result == CUDA_SUCCESS ? kSuccess : kUnknown; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return ToNvml(gangway::cudart::Start()); }
int nvmlInit() { return nvmlInit_v2(); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return ToNvml(cuDriverGetVersion(version)); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  return ToNvml(cuDeviceGetCount(reinterpret_cast<int*>(count)));
}

// The simulated devices are alike in all that a handle can be asked.
int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus*/, void** device) {
  static int any = 0;
  *device = &any;
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, void* /*processes*/) {
  *count = 0;
  return kSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

}  // extern "C"
#pragma GCC visibility pop
