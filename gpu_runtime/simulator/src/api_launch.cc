// Entry points for modules and kernel launches.
#include <cuda.h>

#include <initializer_list>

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

}  // namespace

extern "C" {

// The image is not read: every module offers every registered body.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Enter("cuModuleLoadData", [&](Call& call) {
    const int device = call.HealthyContext().device;
    CUmodule& result = Out(module);
    Require(image != nullptr);
    result = call.driver.modules.Add(std::make_shared<Module>(), device, call.number());
  });
}

CUresult cuModuleUnload(CUmodule hmod) {
  return Enter("cuModuleUnload", [&](Call& call) {
    call.CurrentContext();
    const auto entry = call.driver.modules.Remove(hmod, call.name());
    for (const auto& [name, function] : entry.object->functions) {
      call.driver.functions.Remove(function, call.name());
    }
    return call.Health(entry.device);
  });
}

CUresult cuModuleGetFunction(CUfunction* func, CUmodule hmod, const char* name) {
  return Enter("cuModuleGetFunction", [&](Call& call) {
    const auto entry = call.driver.modules.Get(hmod, call.name());
    call.RequireHealthy(entry.device);
    CUfunction& result = Out(func);
    const std::string symbol = &Out(name);
    const auto kernel = call.driver.kernels.find(symbol);
    if (kernel == call.driver.kernels.end()) {
      call.driver.reports.Fail(CUDA_ERROR_NOT_FOUND, GW_SIM_UNSUPPORTED,
                               call.name() + " asks for the kernel " + symbol +
                                   ", which has no host body. Give it one with "
                                   "gw_sim_register_kernel.");
    }
    auto& functions = entry.object->functions;
    if (!functions.contains(symbol)) {
      functions.emplace(symbol,
                        call.driver.functions.Add(kernel->second, entry.device, call.number()));
    }
    result = functions.at(symbol);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridDimX, unsigned gridDimY,
                        unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                        unsigned blockDimZ, unsigned /*sharedMemBytes*/, CUstream stream,
                        void** params, void** extra) {
  return Enter("cuLaunchKernel", [&](Call& call) {
    const int device = call.HealthyContext().device;
    const auto entry = call.driver.functions.Get(function, call.name());
    Stream& target = call.GetStream(stream);
    const std::string kernel = "the kernel " + entry.object->name;
    call.RequireSameContext(kernel, entry.device, "the current context", device);
    call.RequireSameContext(kernel, entry.device, target.name, target.device);
    if (extra != nullptr) {
      call.driver.reports.Fail(CUDA_ERROR_NOT_SUPPORTED, GW_SIM_UNSUPPORTED,
                               call.name() + " passes `extra`. Use `kernelParams` instead.");
    }
    const int64_t blocks =
        Volume({{gridDimX, kMaxGridX}, {gridDimY, kMaxGridYZ}, {gridDimZ, kMaxGridYZ}});
    const int64_t block = Volume(
        {{blockDimX, kMaxBlockThreads}, {blockDimY, kMaxBlockThreads}, {blockDimZ, kMaxBlockZ}});
    Require(block <= kMaxBlockThreads && blocks <= INT64_MAX / block);

    const auto launch = std::make_shared<Launch>(entry.object, device, blocks * block, params);
    const auto run = [launch](const OperationPtr& operation, Lock& lock) {
      launch->Run(operation, lock);
    };
    call.driver.scheduler.Enqueue(target, entry.object->name + " from " + call.name(),
                                  call.number(), {Task::Kind::kDevice, run});
  });
}

}  // extern "C"
}  // namespace gangway::simulator
