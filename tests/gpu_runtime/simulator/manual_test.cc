// The snippets of docs/simulator.md.
#include "fixture.h"

namespace gangway::simulator_test {
namespace {

void Negate(const gw_sim_thread* thread, const void* const* params) {
  float* at = *static_cast<float* const*>(params[0]) + thread->index;
  void* x = thread->access(thread, at, sizeof(float), alignof(float), GW_SIM_WRITE);
  if (x != nullptr) *static_cast<float*>(x) *= -1;
}

void RunTheCodeUnderTest() {
  std::vector<float> values = {1, -2};
  CUdeviceptr data = Simulator::NewBuffer();
  void* params[] = {&data};
  CUmodule module = nullptr;
  CUfunction negate = nullptr;
  REQUIRE_CU(cuModuleLoadData(&module, "any image"));
  REQUIRE_CU(cuModuleGetFunction(&negate, module, "negate"));
  REQUIRE_CU(cuMemcpyHtoD(data, values.data(), 2 * sizeof(float)));
  REQUIRE_CU(cuLaunchKernel(negate, 1, 1, 1, 2, 1, 1, 0, nullptr, params, nullptr));
  REQUIRE_CU(cuMemcpyDtoH(values.data(), data, 2 * sizeof(float)));
  CHECK(values == std::vector<float>{-1, 2});
  REQUIRE_CU(cuModuleUnload(module));
  REQUIRE_CU(cuMemFree(data));
}

TEST_CASE("the manual's kernel runs under the manual's check") {
  const Simulator devices;
  const size_t sizes[] = {sizeof(float*)};
  gw_sim_register_kernel("negate", Negate, sizes, 1);

  gw_sim_reset();
  RunTheCodeUnderTest();
  gw_sim_check_leaks();
  for (gw_sim_report report; gw_sim_take_report(&report);) FAIL_CHECK(report.message);
}

}  // namespace
}  // namespace gangway::simulator_test
