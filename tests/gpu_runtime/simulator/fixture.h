// A fixture for tests that use the simulator through the driver API, with no Gangway in between.
#ifndef GANGWAY_TESTS_GPU_RUNTIME_SIMULATOR_FIXTURE_H_
#define GANGWAY_TESTS_GPU_RUNTIME_SIMULATOR_FIXTURE_H_

#include <cuda.h>

#include <catch2/catch_test_macros.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "gangway/simulator.h"

#define REQUIRE_CU(call) REQUIRE((call) == CUDA_SUCCESS)

namespace gangway::simulator_test {

using Kinds = std::vector<gw_sim_report_kind>;

// Retains both contexts, makes device 0's current, and gives it two non-blocking streams. A report
// that the test has not taken fails it. The last release cleans up whatever the test made.
class Simulator {
 public:
  static constexpr size_t kSize = 256;

  Simulator() {
    gw_sim_reset();
    const size_t sizes[] = {sizeof(char*), sizeof(int64_t), sizeof(gw_sim_access)};
    REQUIRE(gw_sim_register_kernel("touch", &TouchBody, sizes, 3));
    REQUIRE_CU(cuInit(0));
    REQUIRE_CU(cuDevicePrimaryCtxRetain(&contexts[0], 0));
    REQUIRE_CU(cuDevicePrimaryCtxRetain(&contexts[1], 1));
    REQUIRE_CU(cuCtxSetCurrent(contexts[0]));
    a = NewStream();
    b = NewStream();
  }

  ~Simulator() {
    gw_sim_release_stream(a);
    gw_sim_release_stream(b);
    cuCtxSetCurrent(nullptr);
    cuDevicePrimaryCtxRelease(0);
    cuDevicePrimaryCtxRelease(1);
    const Kinds unexpected = TakeReports();
    gw_sim_reset();
    INFO(messages);
    CHECK(unexpected.empty());
  }

  static CUstream NewStream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = nullptr;
    REQUIRE_CU(cuStreamCreate(&stream, flags));
    return stream;
  }

  static CUdeviceptr NewBuffer(size_t size = kSize) {
    CUdeviceptr buffer = 0;
    REQUIRE_CU(cuMemAlloc(&buffer, size));
    return buffer;
  }

  static CUdeviceptr NewPinned(size_t size = kSize) {
    void* buffer = nullptr;
    REQUIRE_CU(cuMemHostAlloc(&buffer, size, 0));
    return reinterpret_cast<CUdeviceptr>(buffer);
  }

  static CUevent Record(CUstream stream) {
    CUevent event = nullptr;
    REQUIRE_CU(cuEventCreate(&event, CU_EVENT_DEFAULT));
    REQUIRE_CU(cuEventRecord(event, stream));
    return event;
  }

  static CUfunction Function(const char* name) {
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    REQUIRE_CU(cuModuleLoadData(&module, "any image"));
    REQUIRE_CU(cuModuleGetFunction(&function, module, name));
    return function;
  }

  // Queues a kernel whose thread i reads, or adds one to, the int32 at `first + i * stride`.
  static CUresult Touch(CUstream stream, gw_sim_access mode, CUdeviceptr first,
                        unsigned threads = kSize / 4, int64_t stride = 4) {
    void* params[] = {&first, &stride, &mode};
    return cuLaunchKernel(Function("touch"), threads, 1, 1, 1, 1, 1, 0, stream, params, nullptr);
  }

  // Takes the waiting reports, and leaves their text in `messages`.
  Kinds TakeReports() {
    Kinds kinds;
    messages.clear();
    for (gw_sim_report report; gw_sim_take_report(&report);) {
      kinds.push_back(report.kind);
      messages += std::string(report.message) + "\n";
    }
    return kinds;
  }

  // Lets the current context's work finish, and takes the reports.
  Kinds Finish() {
    gw_sim_release_stream(a);
    gw_sim_release_stream(b);
    cuCtxSynchronize();
    return TakeReports();
  }

  bool Mentions(const std::string& text) const { return messages.find(text) != std::string::npos; }

  CUcontext contexts[2] = {};
  CUstream a = nullptr;
  CUstream b = nullptr;
  std::string messages;

 private:
  static void TouchBody(const gw_sim_thread* thread, const void* const* params) {
    const char* first = *static_cast<const char* const*>(params[0]);
    const int64_t stride = *static_cast<const int64_t*>(params[1]);
    const gw_sim_access mode = *static_cast<const gw_sim_access*>(params[2]);
    void* value = thread->access(thread, first + thread->index * stride, 4, 4, mode);
    if (value != nullptr && mode == GW_SIM_WRITE) ++*static_cast<int32_t*>(value);
  }
};

}  // namespace gangway::simulator_test

#endif  // GANGWAY_TESTS_GPU_RUNTIME_SIMULATOR_FIXTURE_H_
