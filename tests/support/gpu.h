// Fixtures for tests that use a GPU, with the simulator's checker turned into assertions.
#ifndef GANGWAY_TESTS_SUPPORT_GPU_H_
#define GANGWAY_TESTS_SUPPORT_GPU_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/gpu.h"
#include "gangway/gpu_tensor.h"
#include "gangway/runtime.h"
#include "gangway/simulator.h"
#include "tests/support/runtimes.h"

namespace gangway::test {

inline constexpr Device kGpu0 = Device::Gpu(0);
inline constexpr Device kGpu1 = Device::Gpu(1);

// Opens the driver that GANGWAY_CUDA_DRIVER names, else the real one, else the simulator. A
// background error fails the test, and on the simulator so does a report or a leak. That is checked
// on destruction, so all that uses the GPU must be gone by then: make it a base class, a fixture or
// the first local.
class GpuTest {
 public:
  // By default it keeps no freed memory, so that the checker sees each free as it happens.
  explicit GpuTest(GpuOptions options = {.retained_bytes = 0});
  GpuTest(const GpuTest&) = delete;
  GpuTest& operator=(const GpuTest&) = delete;
  ~GpuTest();

  bool simulated() const { return simulated_; }
  // For a test whose framework keeps its memory and its context for the life of the process.
  void AllowLeaks() { check_leaks_ = false; }

  // MakeRuntime, on this GPU.
  std::unique_ptr<Runtime> NewRuntime(std::initializer_list<std::string_view> plugins = {},
                                      RuntimeOptions options = {}) const;

  // Waits for the simulator's devices, and takes its reports, which then do not fail the test.
  static std::vector<gw_sim_report> TakeReports();
  std::vector<absl::Status> TakeBackgroundErrors();

  // An entry point of the driver in use. Calling cu* directly would always reach the simulator.
  void* EntryPoint(const char* name) const;

  Ref<Gpu> gpu;

 private:
  struct Errors;

  std::shared_ptr<Errors> errors_;
  bool simulated_ = false;
  bool check_leaks_ = true;
};

// For tests that need the simulator's controls or its two devices, even where there is a GPU.
class SimulatorTest : public GpuTest {
 public:
  explicit SimulatorTest(GpuOptions options = {.retained_bytes = 0});
};

// Keeps a simulated stream's work pending until Release or destruction.
class Hold {
 public:
  explicit Hold(Ref<Stream> stream);
  Hold(Runtime& runtime, Device device) : Hold(Ok(runtime.stream(device))) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { Release(); }

  void Release();

 private:
  Ref<Stream> stream_;
};

// A compact copy on `device`, whose upload is queued.
DenseGpuTensor Upload(Runtime& runtime, const TensorHandle& tensor, Device device = kGpu0,
                      Where where = Where::current());

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_SUPPORT_GPU_H_
