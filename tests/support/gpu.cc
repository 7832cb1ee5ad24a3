#include "tests/support/gpu.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace gangway::test {
namespace {

std::string ChooseDriver() {
  const char* variable = std::getenv("GANGWAY_CUDA_DRIVER");
  std::string driver = variable != nullptr ? variable : "";
  if (driver.empty()) driver = Gpu::Open({.driver = "real"}).ok() ? "real" : "simulated";
  const Ref<Gpu> gpu = Ok(Gpu::Open({.driver = driver}));
  std::fprintf(stderr, "CUDA driver: %s (%s)\n", driver.c_str(),
               Ok(gpu->DeviceName(kGpu0)).c_str());
  return driver;
}

GpuOptions OnSimulator(GpuOptions options) {
  static const int announced =
      std::fprintf(stderr, "CUDA driver for tests that need the simulator: simulated\n");
  static_cast<void>(announced);
  options.driver = "simulated";
  return options;
}

// A poisoned context fails these calls, and has no work left to wait for.
void WaitForSimulatedDevices() {
  for (const CUdevice device : {0, 1}) {
    CUcontext context = nullptr;
    if (cuDevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS) continue;
    if (cuCtxPushCurrent(context) == CUDA_SUCCESS) {
      cuCtxSynchronize();
      cuCtxPopCurrent(&context);
    }
    cuDevicePrimaryCtxRelease(device);
  }
}

}  // namespace

struct GpuTest::Errors {
  std::mutex mutex;
  std::vector<absl::Status> statuses;
};

GpuTest::GpuTest(GpuOptions options) : errors_(std::make_shared<Errors>()) {
  if (options.driver.empty()) {
    static const std::string chosen = ChooseDriver();
    options.driver = chosen;
  }
  simulated_ = options.driver == "simulated";
  if (simulated_) gw_sim_reset();
  options.on_background_error = [errors = errors_](const absl::Status& error) {
    const std::lock_guard lock(errors->mutex);
    errors->statuses.push_back(error);
  };
  gpu = Ok(Gpu::Open(options));
}

GpuTest::~GpuTest() {
  if (gpu) gpu->Reclaim();
  gpu = nullptr;
  for (const absl::Status& error : TakeBackgroundErrors())
    FAIL_CHECK("in the background: " << error);
  if (!simulated_) return;
  gw_sim_fail_call(nullptr, 0, CUDA_ERROR_UNKNOWN);
  if (check_leaks_) gw_sim_check_leaks();
  std::string reports;
  for (const gw_sim_report& report : TakeReports()) reports.append(report.message).append("\n");
  if (!reports.empty()) FAIL_CHECK(reports);
}

std::unique_ptr<Runtime> GpuTest::NewRuntime(std::initializer_list<std::string_view> plugins,
                                             RuntimeOptions options) const {
  options.gpu = gpu;
  return MakeRuntime(plugins, std::move(options));
}

std::vector<gw_sim_report> GpuTest::TakeReports() {
  WaitForSimulatedDevices();
  std::vector<gw_sim_report> reports;
  for (gw_sim_report report; gw_sim_take_report(&report);) reports.push_back(report);
  return reports;
}

std::vector<absl::Status> GpuTest::TakeBackgroundErrors() {
  const std::lock_guard lock(errors_->mutex);
  return std::exchange(errors_->statuses, {});
}

void* GpuTest::EntryPoint(const char* name) const {
  auto* find = &cuGetProcAddress;
  if (!simulated_) {
    const std::string& driver = gpu->driver();
    void* library = dlopen(driver == "real" ? "libcuda.so.1" : driver.c_str(), RTLD_NOW);
    REQUIRE(library != nullptr);
    find = reinterpret_cast<decltype(find)>(dlsym(library, "cuGetProcAddress_v2"));
  }
  void* function = nullptr;
  find(name, &function, 12000, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  REQUIRE(function != nullptr);
  return function;
}

SimulatorTest::SimulatorTest(GpuOptions options) : GpuTest(OnSimulator(std::move(options))) {}

Hold::Hold(Ref<Stream> stream) : stream_(std::move(stream)) {
  REQUIRE(gw_sim_hold_stream(stream_->native()));
}

void Hold::Release() {
  if (stream_) gw_sim_release_stream(stream_->native());
  stream_ = nullptr;
}

DenseGpuTensor Upload(Runtime& runtime, const TensorHandle& tensor, Device device, Where where) {
  return Ok(runtime.Get<DenseGpuTensor>(tensor, {.device = device, .copy = CopyPolicy::kAlways}),
            where);
}

}  // namespace gangway::test
