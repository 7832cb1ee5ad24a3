// The runtime API's calls that pick and describe devices, pointers and the driver.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <iterator>

#include "front.h"

namespace gangway::cudart {
namespace {

// How cudaDeviceProp begins in CUDA 12, which has two members more than 13 does here.
struct Cuda12Properties {
  char name[256];
  cudaUUID_t uuid;
  char luid[8];
  unsigned luidDeviceNodeMask;
  size_t totalGlobalMem;
  size_t sharedMemPerBlock;
  int regsPerBlock;
  int warpSize;
  size_t memPitch;
  int maxThreadsPerBlock;
  int maxThreadsDim[3];
  int maxGridSize[3];
  int clockRate;
  size_t totalConstMem;
  int major;
  int minor;
  size_t textureAlignment;
  size_t texturePitchAlignment;
  int deviceOverlap;
  int multiProcessorCount;
};

template <typename Properties>
CUresult Describe(Properties* out, int device) {
  if (out == nullptr) return CUDA_ERROR_INVALID_VALUE;
  std::memset(out, 0, sizeof(Properties));
  const CUresult named = cuDeviceGetName(out->name, sizeof(out->name), device);
  if (named != CUDA_SUCCESS) return named;
  const auto read = [device](int* value, int count, CUdevice_attribute first) {
    for (int i = 0; i < count; ++i) {
      cuDeviceGetAttribute(value + i, static_cast<CUdevice_attribute>(first + i), device);
    }
  };
  read(&out->warpSize, 1, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  read(&out->maxThreadsPerBlock, 1, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  read(out->maxThreadsDim, 3, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
  read(out->maxGridSize, 3, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  read(&out->major, 1, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  read(&out->minor, 1, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  read(&out->multiProcessorCount, 1, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  return cuDeviceTotalMem(&out->totalGlobalMem, device);
}

CUresult SetDevice(int device) {
  CUcontext context = nullptr;
  const CUresult result = PrimaryContext(device, &context);
  return result == CUDA_SUCCESS ? cuCtxSetCurrent(context) : result;
}

CUresult EnablePeer(int device, unsigned flags) {
  CUcontext peer = nullptr;
  const CUresult result = PrimaryContext(device, &peer);
  return result == CUDA_SUCCESS ? cuCtxEnablePeerAccess(peer, flags) : result;
}

CUresult DescribePointer(cudaPointerAttributes* out, const void* pointer) {
  if (out == nullptr) return CUDA_ERROR_INVALID_VALUE;
  std::memset(out, 0, offsetof(cudaPointerAttributes, reserved));  // CUDA 12's ends there.
  unsigned managed = 0;
  CUpointer_attribute keys[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* values[] = {&out->type, &managed, &out->device, &out->devicePointer, &out->hostPointer};
  const CUresult result = cuPointerGetAttributes(std::size(keys), keys, values, Address(pointer));
  if (managed != 0) out->type = cudaMemoryTypeManaged;
  return result;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return Ask(cuDeviceGetCount, count); }
cudaError_t cudaGetDevice(int* device) { return Ask(CurrentDevice, device); }
cudaError_t cudaSetDevice(int device) { return Ask(SetDevice, device); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return Ask(Describe<cudaDeviceProp>, prop, device);
}
cudaError_t cudaGetDeviceProperties_v2(Cuda12Properties* prop, int device) {
  return Ask(Describe<Cuda12Properties>, prop, device);
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return Ask(cuDeviceGetAttribute, value, static_cast<CUdevice_attribute>(attr), device);
}
cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return Ask(cuDeviceCanAccessPeer, canAccessPeer, device, peerDevice);
}
cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
  return Run(EnablePeer, peerDevice, flags);
}

// All streams have the same priority.
cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  if (leastPriority != nullptr) *leastPriority = 0;
  if (greatestPriority != nullptr) *greatestPriority = 0;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return Ask(DescribePointer, attributes, ptr);
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  return Finish(cuDriverGetVersion(driverVersion));
}
cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  return Finish(cuDriverGetVersion(runtimeVersion));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  int newest = 0;
  cuDriverGetVersion(&newest);
  return Finish(cuGetProcAddress(symbol, funcPtr, std::min(static_cast<int>(cudaVersion), newest),
                                 flags,
                                 reinterpret_cast<CUdriverProcAddressQueryResult*>(driverStatus)));
}
// Only CUDA 12 has it.
cudaError_t cudaGetDriverEntryPoint(const char* symbol, void** funcPtr, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* driverStatus) {
  return cudaGetDriverEntryPointByVersion(symbol, funcPtr, 12000, flags, driverStatus);
}

}  // extern "C"
}  // namespace gangway::cudart
