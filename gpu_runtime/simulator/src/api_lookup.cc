// Entry points that look things up by name: other entry points, and errors.
#include <cuda.h>

#include <cstdio>
#include <utility>
#include <vector>

#include "call.h"
#include "gangway/simulator.h"

// cuda.h hides the first version behind a macro for the second.
#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress(const char* symbol, void** pfn, int version, cuuint64_t flags);

namespace gangway::simulator {
namespace {

// `kFunction` with the null stream meaning the thread's default stream, not the legacy one.
template <auto kFunction>
struct PerThread;

template <typename... Args, CUresult (*kFunction)(Args...)>
struct PerThread<kFunction> {
  static CUresult Run(Args... args) {
    ThisThread().null_stream_is_per_thread = true;
    const CUresult result = kFunction(args...);
    ThisThread().null_stream_is_per_thread = false;
    return result;
  }
};

struct EntryPoint {
  std::string_view name;
  int since;  // the CUDA version that gave it this signature, from cudaTypedefs.h
  void* legacy;
  void* per_thread;
  bool counted;
};

template <auto kFunction>
EntryPoint Counted(std::string_view name, int since) {
  return {name, since, reinterpret_cast<void*>(kFunction),
          reinterpret_cast<void*>(&PerThread<kFunction>::Run), true};
}

template <auto kFunction>
EntryPoint Uncounted(std::string_view name, int since) {
  return {name, since, reinterpret_cast<void*>(kFunction), reinterpret_cast<void*>(kFunction),
          false};
}

// PyTorch does not start unless it finds these, though it calls them only to share memory between
// processes.
constexpr const char* kLacking[] = {"cuMemExportToShareableHandle",
                                    "cuMemGetAddressRange",
                                    "cuMemImportFromShareableHandle",
                                    "cuMemGetAllocationPropertiesFromHandle",
                                    "cuMemRetainAllocationHandle",
                                    "cuMemsetD32Async",
                                    "cuStreamWriteValue32"};

template <size_t kIndex>
CUresult Lack() {
  return Enter([](Call& call) { call.Unsupported("is not simulated"); }, kLacking[kIndex]);
}

template <size_t... kIndex>
void AddLacking(std::vector<EntryPoint>& entry_points, std::index_sequence<kIndex...> /*all*/) {
  (entry_points.push_back(Counted<Lack<kIndex>>(kLacking[kIndex], 0)), ...);
}

// Later versions of a name come after earlier ones.
std::vector<EntryPoint> ListEntryPoints() {
// The name is quoted before cuda.h's macros add its version suffix.
#define GW_ENTRY(name, since) Counted<name>(#name, since)
  std::vector<EntryPoint> entry_points = {
      Uncounted<cuGetProcAddress>("cuGetProcAddress", 11030),
      Uncounted<cuGetProcAddress_v2>("cuGetProcAddress", 12000),
      Uncounted<cuGetErrorName>("cuGetErrorName", 6000),
      Uncounted<cuGetErrorString>("cuGetErrorString", 6000),
      Uncounted<gw_sim_register_kernel>("gw_sim_register_kernel", 0),
      GW_ENTRY(cuCtxEnablePeerAccess, 4000),
      GW_ENTRY(cuCtxGetCurrent, 4000),
      GW_ENTRY(cuCtxGetDevice, 2000),
      GW_ENTRY(cuCtxPopCurrent, 4000),
      GW_ENTRY(cuCtxPushCurrent, 4000),
      GW_ENTRY(cuCtxRecordEvent, 12050),
      GW_ENTRY(cuCtxWaitEvent, 12050),
      GW_ENTRY(cuCtxSetCurrent, 4000),
      GW_ENTRY(cuCtxSynchronize, 2000),
      GW_ENTRY(cuDeviceCanAccessPeer, 4000),
      GW_ENTRY(cuDeviceGet, 2000),
      GW_ENTRY(cuDeviceGetAttribute, 2000),
      GW_ENTRY(cuDeviceGetCount, 2000),
      GW_ENTRY(cuDeviceGetDefaultMemPool, 11020),
      GW_ENTRY(cuDeviceGetName, 2000),
      GW_ENTRY(cuDevicePrimaryCtxGetState, 7000),
      GW_ENTRY(cuDevicePrimaryCtxRelease, 11000),
      GW_ENTRY(cuDevicePrimaryCtxRetain, 7000),
      GW_ENTRY(cuDeviceTotalMem, 3020),
      GW_ENTRY(cuDriverGetVersion, 2020),
      GW_ENTRY(cuEventCreate, 2000),
      GW_ENTRY(cuEventDestroy, 4000),
      GW_ENTRY(cuEventElapsedTime, 2000),
      GW_ENTRY(cuEventQuery, 2000),
      GW_ENTRY(cuEventRecord, 2000),
      GW_ENTRY(cuEventSynchronize, 2000),
      GW_ENTRY(cuGraphDestroy, 10000),
      GW_ENTRY(cuGraphExecDestroy, 10000),
      GW_ENTRY(cuGraphGetNodes, 10000),
      GW_ENTRY(cuGraphInstantiateWithFlags, 11040),
      GW_ENTRY(cuGraphLaunch, 10000),
      GW_ENTRY(cuInit, 2000),
      GW_ENTRY(cuLaunchHostFunc, 10000),
      GW_ENTRY(cuLaunchKernel, 4000),
      GW_ENTRY(cuMemAddressFree, 10020),
      GW_ENTRY(cuMemAddressReserve, 10020),
      GW_ENTRY(cuMemAlloc, 3020),
      GW_ENTRY(cuMemAllocAsync, 11020),
      GW_ENTRY(cuMemAllocFromPoolAsync, 11020),
      GW_ENTRY(cuMemAllocHost, 3020),
      GW_ENTRY(cuMemAllocManaged, 6000),
      GW_ENTRY(cuMemCreate, 10020),
      GW_ENTRY(cuMemFree, 3020),
      GW_ENTRY(cuMemFreeAsync, 11020),
      GW_ENTRY(cuMemFreeHost, 2000),
      GW_ENTRY(cuMemGetAllocationGranularity, 10020),
      GW_ENTRY(cuMemGetInfo, 3020),
      GW_ENTRY(cuMemHostAlloc, 2020),
      GW_ENTRY(cuMemMap, 10020),
      GW_ENTRY(cuMemPoolCreate, 11020),
      GW_ENTRY(cuMemPoolDestroy, 11020),
      GW_ENTRY(cuMemPoolGetAttribute, 11020),
      GW_ENTRY(cuMemPoolSetAccess, 11020),
      GW_ENTRY(cuMemPoolSetAttribute, 11020),
      GW_ENTRY(cuMemPoolTrimTo, 11020),
      GW_ENTRY(cuMemRelease, 10020),
      GW_ENTRY(cuMemSetAccess, 10020),
      GW_ENTRY(cuMemUnmap, 10020),
      GW_ENTRY(cuMemcpy, 4000),
      GW_ENTRY(cuMemcpyAsync, 4000),
      GW_ENTRY(cuMemcpyDtoD, 3020),
      GW_ENTRY(cuMemcpyDtoDAsync, 3020),
      GW_ENTRY(cuMemcpyDtoH, 3020),
      GW_ENTRY(cuMemcpyDtoHAsync, 3020),
      GW_ENTRY(cuMemcpyHtoD, 3020),
      GW_ENTRY(cuMemcpyHtoDAsync, 3020),
      GW_ENTRY(cuMemcpyPeerAsync, 4000),
      GW_ENTRY(cuMemsetD8, 3020),
      GW_ENTRY(cuMemsetD8Async, 3020),
      GW_ENTRY(cuModuleGetFunction, 2000),
      GW_ENTRY(cuModuleLoadData, 2000),
      GW_ENTRY(cuModuleUnload, 2000),
      GW_ENTRY(cuPointerGetAttribute, 4000),
      GW_ENTRY(cuPointerGetAttributes, 7000),
      GW_ENTRY(cuStreamBeginCapture, 10010),
      GW_ENTRY(cuStreamCreate, 2000),
      GW_ENTRY(cuStreamDestroy, 4000),
      GW_ENTRY(cuStreamEndCapture, 10000),
      GW_ENTRY(cuStreamGetCaptureInfo, 12030),
      GW_ENTRY(cuStreamGetCtx, 9020),
      GW_ENTRY(cuStreamIsCapturing, 10000),
      GW_ENTRY(cuStreamQuery, 2000),
      GW_ENTRY(cuStreamSynchronize, 2000),
      GW_ENTRY(cuStreamWaitEvent, 3020),
      GW_ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
      Counted<cuCtxGetDevice_v2>("cuCtxGetDevice", 13000),
      Counted<cuCtxSynchronize_v2>("cuCtxSynchronize", 13000),
      Counted<cuStreamGetCtx_v2>("cuStreamGetCtx", 12050),
  };
#undef GW_ENTRY
  AddLacking(entry_points, std::make_index_sequence<std::size(kLacking)>());
  return entry_points;
}

const std::vector<EntryPoint>& EntryPoints() {
  static const auto* const entry_points = new std::vector(ListEntryPoints());
  return *entry_points;
}

struct ErrorText {
  CUresult error;
  const char* name;
  const char* description;
};

// Those that the simulator returns, and those that a test is likely to inject.
#define GW_ERROR(name, description) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, description}
constexpr ErrorText kErrors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    GW_ERROR(INVALID_VALUE, "invalid argument"),
    GW_ERROR(OUT_OF_MEMORY, "out of memory"),
    GW_ERROR(NOT_INITIALIZED, "cuInit has not been called"),
    GW_ERROR(DEINITIALIZED, "the driver is shutting down"),
    GW_ERROR(NO_DEVICE, "there is no CUDA device"),
    GW_ERROR(INVALID_DEVICE, "invalid device ordinal"),
    GW_ERROR(INVALID_IMAGE, "invalid kernel image"),
    GW_ERROR(INVALID_CONTEXT, "invalid device context"),
    GW_ERROR(NO_BINARY_FOR_GPU, "no kernel image suits the device"),
    GW_ERROR(ECC_UNCORRECTABLE, "uncorrectable ECC error"),
    GW_ERROR(PEER_ACCESS_UNSUPPORTED, "these devices do not offer peer access"),
    GW_ERROR(UNSUPPORTED_PTX_VERSION, "the PTX is too new for the driver"),
    GW_ERROR(ILLEGAL_STATE, "the object is in the wrong state"),
    GW_ERROR(CONTAINED, "an error on the device was contained"),
    GW_ERROR(INVALID_HANDLE, "invalid resource handle"),
    GW_ERROR(NOT_FOUND, "named symbol not found"),
    GW_ERROR(NOT_READY, "the work has not finished"),
    GW_ERROR(ILLEGAL_ADDRESS, "a kernel accessed an illegal address"),
    GW_ERROR(LAUNCH_OUT_OF_RESOURCES, "the launch needs too many resources"),
    GW_ERROR(LAUNCH_TIMEOUT, "a kernel ran for too long"),
    GW_ERROR(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    GW_ERROR(CONTEXT_IS_DESTROYED, "the context is destroyed"),
    GW_ERROR(ASSERT, "a kernel's assertion failed"),
    GW_ERROR(TOO_MANY_PEERS, "the device has no room for another peer"),
    GW_ERROR(ILLEGAL_INSTRUCTION, "a kernel ran an illegal instruction"),
    GW_ERROR(MISALIGNED_ADDRESS, "a kernel accessed a misaligned address"),
    GW_ERROR(LAUNCH_FAILED, "a kernel failed"),
    GW_ERROR(TENSOR_MEMORY_LEAK, "a kernel did not free its tensor memory"),
    GW_ERROR(NOT_PERMITTED, "operation not permitted"),
    GW_ERROR(NOT_SUPPORTED, "operation not supported"),
    GW_ERROR(SYSTEM_DRIVER_MISMATCH, "the driver library and the kernel module differ"),
    GW_ERROR(STREAM_CAPTURE_UNSUPPORTED, "the call is not permitted during a capture"),
    GW_ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error has invalidated the capture"),
    GW_ERROR(STREAM_CAPTURE_UNMATCHED, "the capture did not begin on this stream"),
    GW_ERROR(STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    GW_ERROR(STREAM_CAPTURE_ISOLATION, "the capture would depend on work outside it"),
    GW_ERROR(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
    GW_ERROR(CAPTURED_EVENT, "the event was last recorded in a capture"),
    GW_ERROR(EXTERNAL_DEVICE, "a device outside CUDA failed"),
    GW_ERROR(UNKNOWN, "unknown error"),
};
#undef GW_ERROR

CUresult GetErrorText(CUresult error, const char* ErrorText::* field, const char** out) {
  if (out == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *out = nullptr;
  for (const ErrorText& text : kErrors) {
    if (text.error == error) *out = text.*field;
  }
  return *out == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

bool IsCountedEntryPoint(std::string_view name) {
  return std::ranges::any_of(
      EntryPoints(), [&](const EntryPoint& entry) { return entry.counted && entry.name == name; });
}

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** str) {
  return GetErrorText(error, &ErrorText::name, str);
}

CUresult cuGetErrorString(CUresult error, const char** str) {
  return GetErrorText(error, &ErrorText::description, str);
}

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (symbol == nullptr || pfn == nullptr || version > Driver::Get().version ||
      flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *pfn = nullptr;
  auto found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const EntryPoint& entry : EntryPoints()) {
    if (entry.name != symbol) continue;
    if (entry.since <= version) {
      *pfn =
          flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? entry.per_thread : entry.legacy;
    }
    found =
        *pfn != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  // Not a report: probing for an optional entry point is no mistake.
  if (status != nullptr) {
    *status = found;
  } else if (*pfn == nullptr) {
    std::fprintf(stderr, "Gangway's CUDA simulator has no entry point %s for CUDA version %d.\n",
                 symbol, version);
  }
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* symbol, void** pfn, int version, cuuint64_t flags) {
  const CUresult result = cuGetProcAddress_v2(symbol, pfn, version, flags, nullptr);
  return result == CUDA_SUCCESS && *pfn == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}

}  // extern "C"
}  // namespace gangway::simulator
