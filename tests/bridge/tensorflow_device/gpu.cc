#include "gpu.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels.fatbin.h"

namespace gangway::test_device {
namespace {

constexpr int kApiVersion = 12000;

Driver driver;

std::string ErrorName(CUresult result) {
  const char* name = nullptr;
  if (driver.cuGetErrorName != nullptr) driver.cuGetErrorName(result, &name);
  return name != nullptr ? name : "CUDA error " + std::to_string(result);
}

void Require(CUresult result, const std::string& what) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("cannot " + what + ": " + ErrorName(result));
}

void LoadDriver() {
  const char* path = std::getenv("GANGWAY_TEST_DRIVER");
  if (path == nullptr) {
    throw std::runtime_error("set GANGWAY_TEST_DRIVER to the simulator's path or to libcuda.so.1");
  }
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "cuGetProcAddress_v2");
  if (entry == nullptr) throw std::runtime_error(dlerror());

  const auto resolve = [entry]<typename Function>(const std::string& name, Function*& function) {
    void* address = nullptr;
    CUdriverProcAddressQueryResult outcome{};
    Require(reinterpret_cast<decltype(&cuGetProcAddress_v2)>(entry)(
                name.c_str(), &address, kApiVersion, CU_GET_PROC_ADDRESS_DEFAULT, &outcome),
            "find " + name);
    if (address == nullptr) throw std::runtime_error("the driver lacks " + name);
    function = reinterpret_cast<Function*>(address);
  };
#define GW_RESOLVE(name) resolve(#name, driver.name);
  GW_FOR_EACH_DRIVER_CALL(GW_RESOLVE)
#undef GW_RESOLVE
  Require(driver.cuInit(0), "start the driver");
}

std::vector<int> Ordinals() {
  std::vector<int> ordinals;
  if (const char* list = std::getenv("GANGWAY_TEST_GPUS")) {
    std::istringstream items(list);
    for (std::string item; std::getline(items, item, ',');) {
      if (item.size() != 1 || item[0] < '0' || item[0] > '9') {
        throw std::runtime_error("GANGWAY_TEST_GPUS must list CUDA ordinals, such as 1,0");
      }
      ordinals.push_back(item[0] - '0');
    }
    return ordinals;
  }
  int count = 0;
  Require(driver.cuDeviceGetCount(&count), "count the devices");
  ordinals.resize(count);
  std::iota(ordinals.begin(), ordinals.end(), 0);
  return ordinals;
}

void Open(int ordinal, Gpu& gpu) {
  CUdevice device = 0;
  Require(driver.cuDeviceGet(&device, ordinal), "find CUDA device " + std::to_string(ordinal));
  Require(driver.cuDevicePrimaryCtxRetain(&gpu.context, device), "retain a primary context");
  const CurrentContext current(gpu);
  Require(driver.cuStreamCreate(&gpu.housekeeping, CU_STREAM_NON_BLOCKING), "make a stream");
  CUmodule module = nullptr;
  Require(driver.cuModuleLoadData(&module, kFatbin), "load the kernels");
  Require(driver.cuModuleGetFunction(&gpu.add, module, "gw_add_f32"), "find gw_add_f32");
  Require(driver.cuModuleGetFunction(&gpu.mul, module, "gw_mul_f32"), "find gw_mul_f32");
}

}  // namespace

std::deque<Gpu>& Gpus() {
  // Never destroyed: TensorFlow's threads may free tensors while the process exits.
  static std::deque<Gpu>* const gpus = [] {
    auto* opened = new std::deque<Gpu>;
    try {
      LoadDriver();
      for (const int ordinal : Ordinals()) Open(ordinal, opened->emplace_back());
    } catch (const std::runtime_error& error) {
      // TensorFlow would abort on an error from SE_InitPlugin.
      std::fprintf(stderr, "tensorflow_device offers no GPU: %s\n", error.what());
      opened->clear();
    }
    return opened;
  }();
  return *gpus;
}

const Driver& Cuda() { return driver; }

CurrentContext::CurrentContext(const Gpu& gpu)
    : pushed_(driver.cuCtxPushCurrent(gpu.context) == CUDA_SUCCESS) {}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  if (pushed_) driver.cuCtxPopCurrent(&popped);
}

bool Check(CUresult result, TF_Status* status) {
  if (result != CUDA_SUCCESS) TF_SetStatus(status, TF_INTERNAL, ErrorName(result).c_str());
  return result == CUDA_SUCCESS;
}

}  // namespace gangway::test_device
