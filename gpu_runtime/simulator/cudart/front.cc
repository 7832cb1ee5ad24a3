// What the runtime API has and the driver does not: an implicit start, and a last error.
#include "front.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string>
#include <utility>

#include "gangway/simulator.h"

namespace gangway::cudart {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
// What cudaErrorNotSupported last meant on this thread.
thread_local std::array<char, 160> lack{};

std::mutex contexts_mutex;
std::array<std::atomic<CUcontext>, 2> contexts;

void Report(const std::string& message) { gw_sim_add_report(GW_SIM_UNSUPPORTED, message.c_str()); }

// PyTorch's own kernels cannot run here.
void LoadKernelsForPyTorch() {
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&Start), &self);
  const std::filesystem::path kernels =
      std::filesystem::path(self.dli_fname).replace_filename("gangway_aten_cuda.so");
  if (dlopen(kernels.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) {
    Report(std::string("cannot load the stand-in for PyTorch's CUDA kernels: ") + dlerror());
  }
}

// Queued work is checked only as it runs, and must end before the libraries that it calls do.
void FinishWorkAtExit() {
  static const pid_t kProcess = getpid();
  std::atexit([] {
    if (getpid() == kProcess) gw_sim_finish();
  });
}

}  // namespace

cudaError_t Finish(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUresult Start() {
  static const CUresult kStarted = cuInit(0);
  return kStarted;
}

CUresult StartOnDevice() {
  static std::once_flag first_use;
  std::call_once(first_use, [] {
    LoadKernelsForPyTorch();
    FinishWorkAtExit();
  });
  CUcontext context = nullptr;
  CUresult result = Start();
  if (result == CUDA_SUCCESS) result = cuCtxGetCurrent(&context);
  if (result != CUDA_SUCCESS) return result;
  const bool had_context = context != nullptr;
  // Whoever made that one current may release it, and the runtime's objects have to outlive that.
  int device = 0;
  result = CurrentDevice(&device);
  if (result == CUDA_SUCCESS) result = PrimaryContext(device, &context);
  return result != CUDA_SUCCESS || had_context ? result : cuCtxSetCurrent(context);
}

CUresult PrimaryContext(int device, CUcontext* context) {
  if (device < 0 || device >= std::ssize(contexts)) return CUDA_ERROR_INVALID_DEVICE;
  const std::lock_guard lock(contexts_mutex);
  *context = contexts[device];
  if (*context != nullptr) return CUDA_SUCCESS;
  const CUresult result = cuDevicePrimaryCtxRetain(context, device);
  contexts[device] = *context;
  return result;
}

CUresult CurrentDevice(int* device) {
  if (device == nullptr) return CUDA_ERROR_INVALID_VALUE;
  CUcontext current = nullptr;
  const CUresult result = cuCtxGetCurrent(&current);
  *device = 0;
  if (current == nullptr) return result;
  for (; *device < std::ssize(contexts); ++*device) {
    if (contexts[*device] == current) return CUDA_SUCCESS;
  }
  return cuCtxGetDevice(device);
}

extern "C" {

int gw_cudart_lacks(const char* name) {
  std::snprintf(lack.data(), lack.size(), "Gangway's CUDA simulator has no %s", name);
  Report(std::string(lack.data()) + ".");
  return Finish(CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* name = nullptr;
  cuGetErrorName(static_cast<CUresult>(error), &name);
  return name != nullptr ? name : "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNotSupported && lack[0] != '\0') return lack.data();
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

}  // extern "C"
}  // namespace gangway::cudart
