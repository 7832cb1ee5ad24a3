// Entry points for modules and kernel launches.
#include <cuda.h>

#include <cmath>
#include <cstdlib>
#include <initializer_list>
#include <string_view>

#include "call.h"

namespace gangway::simulator {
namespace {

struct Extent {
  unsigned size;
  unsigned limit;
};

int64_t Volume(std::initializer_list<Extent> extents) {
  int64_t volume = 1;  // the limits keep it below 2^63
  for (const auto [size, limit] : extents) {
    Require(size > 0 && size <= limit);
    volume *= size;
  }
  return volume;
}

// A driver takes PTX up to its own version of the language, which was 8.0 in CUDA 12.0. Machine
// code must be from a toolkit of no later a major version, here taken to be the simulator's own.
void RequireLoadable(const char* image, int driver_version) {
  constexpr std::string_view kFatbinMagic = "\x50\xed\x55\xba";
  const std::string_view text = image;
  if (text.starts_with(kFatbinMagic)) {
    Require(driver_version / 1000 >= CUDA_VERSION / 1000, CUDA_ERROR_INVALID_IMAGE);
  } else if (const size_t at = text.find(".version "); at != std::string_view::npos) {
    const int cuda = static_cast<int>(std::lround(std::strtod(image + at + 9, nullptr) * 10)) + 40;
    Require(cuda / 10 * 1000 + cuda % 10 * 10 <= driver_version,
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  }
}

}  // namespace

extern "C" {

// Only the image's version is read: every module offers every registered body.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    CUmodule& result = Out(module);
    call.RequireSafe();
    RequireLoadable(&Out(static_cast<const char*>(image)), call.driver.version);
    result = call.driver.modules.Add(std::make_shared<Module>(), device, call.number());
  });
}

CUresult cuModuleUnload(CUmodule hmod) {
  return Enter([&](Call& call) {
    call.CurrentContext();
    const auto entry = call.driver.modules.Remove(hmod, call.name());
    for (const auto& [name, function] : entry.object->functions) {
      call.driver.functions.Remove(function, call.name());
    }
    return call.Health(entry.device);
  });
}

CUresult cuModuleGetFunction(CUfunction* func, CUmodule hmod, const char* name) {
  return Enter([&](Call& call) {
    const auto entry = call.driver.modules.Get(hmod, call.name());
    call.RequireHealthy(entry.device);
    CUfunction& result = Out(func);
    const std::string symbol = &Out(name);
    const auto kernel = call.driver.kernels.find(symbol);
    if (kernel == call.driver.kernels.end()) {
      call.Fail(CUDA_ERROR_NOT_FOUND, GW_SIM_UNSUPPORTED, "asks for the kernel ", symbol,
                ", which has no host body. Give it one with gw_sim_register_kernel");
    }
    auto& functions = entry.object->functions;
    if (!functions.contains(symbol)) {
      // It goes with its module, so it is no leak of its own.
      functions.emplace(symbol, call.driver.functions.Add(kernel->second, entry.device, 0));
    }
    result = functions.at(symbol);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridDimX, unsigned gridDimY,
                        unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                        unsigned blockDimZ, unsigned /*sharedMemBytes*/, CUstream stream,
                        void** params, void** extra) {
  return Enter([&](Call& call) {
    const int device = call.HealthyContext().device;
    const auto entry = call.driver.functions.Get(function, call.name());
    Stream& target = call.GetStream(stream);
    const std::string kernel = "the kernel " + entry.object->name;
    call.RequireSameContext(kernel, entry.device, "the current context", device);
    call.RequireSameContext(kernel, entry.device, target.name, target.device);
    if (extra != nullptr) call.Unsupported("passes `extra`. Use `kernelParams` instead");
    const int64_t blocks =
        Volume({{gridDimX, kMaxGridX}, {gridDimY, kMaxGridYZ}, {gridDimZ, kMaxGridYZ}});
    const int64_t block = Volume(
        {{blockDimX, kMaxBlockThreads}, {blockDimY, kMaxBlockThreads}, {blockDimZ, kMaxBlockZ}});
    Require(block <= kMaxBlockThreads && blocks <= INT64_MAX / block);
    call.Enqueue(target, Launch(*entry.object, device, blocks * block, params),
                 entry.object->name + " from ");
  });
}

}  // extern "C"
}  // namespace gangway::simulator
