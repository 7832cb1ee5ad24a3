// Stream capture, virtual memory, and the controls that go with them.
#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "fixture.h"

namespace gangway::simulator_test {
namespace {

TEST_CASE_METHOD(Simulator, "captured work runs at each launch of its graph, and not before") {
  const CUdeviceptr counter = NewBuffer();
  REQUIRE_CU(cuMemsetD8Async(counter, 0, 4, a));
  REQUIRE_CU(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_RELAXED));
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, counter, 1));
  REQUIRE_CU(cuStreamWaitEvent(b, Record(a), 0));
  REQUIRE_CU(Touch(b, GW_SIM_WRITE, counter, 1));
  REQUIRE_CU(cuStreamWaitEvent(a, Record(b), 0));
  CUgraph graph = nullptr;
  REQUIRE_CU(cuStreamEndCapture(a, &graph));
  CUgraphExec executable = nullptr;
  REQUIRE_CU(cuGraphInstantiate(&executable, graph, 0));
  for (const int32_t expected : {0, 2, 4}) {
    int32_t total = -1;
    REQUIRE_CU(cuMemcpyDtoHAsync(&total, counter, 4, a));
    CHECK(total == expected);
    REQUIRE_CU(cuGraphLaunch(executable, a));
  }
  CHECK(Finish().empty());
}

TEST_CASE_METHOD(Simulator,
                 "a call that conflicts with a capture invalidates it, and is reported") {
  const CUdeviceptr buffer = NewBuffer();
  CUevent earlier = Record(b);
  CUevent captured = Record(b);
  REQUIRE_CU(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_RELAXED));
  REQUIRE_CU(cuEventRecord(captured, a));
  const int mistake = GENERATE(0, 1, 2, 3, 4, 5, 6);
  CAPTURE(mistake);
  if (mistake == 0) CHECK(cuStreamSynchronize(a) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (mistake == 1) CHECK(cuCtxSynchronize() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (mistake == 2) CHECK(cuCtxRecordEvent(contexts[0], earlier) != CUDA_SUCCESS);
  if (mistake == 3) CHECK(cuEventQuery(captured) == CUDA_ERROR_CAPTURED_EVENT);
  if (mistake == 4) CHECK(cuStreamWaitEvent(a, earlier, 0) == CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (mistake == 5) CHECK(cuStreamWaitEvent(nullptr, captured, 0) != CUDA_SUCCESS);
  if (mistake == 6) {
    REQUIRE_CU(cuStreamWaitEvent(b, captured, 0));
    REQUIRE_CU(cuMemsetD8Async(buffer, 0, 4, b));
  }
  CUgraph graph = nullptr;
  CHECK(cuStreamEndCapture(a, &graph) == (mistake == 6 ? CUDA_ERROR_STREAM_CAPTURE_UNJOINED
                                                       : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
  CHECK(Finish() == Kinds{GW_SIM_BROKEN_CAPTURE});
}

TEST_CASE_METHOD(Simulator,
                 "another thread's query harms a capture only if both modes are global") {
  const auto mode = GENERATE(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  const bool relaxed = GENERATE(false, true);
  CUevent event = Record(b);
  REQUIRE_CU(cuStreamBeginCapture(a, mode));
  std::thread([&] {
    CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (relaxed) cuThreadExchangeStreamCaptureMode(&own);
    cuEventQuery(event);
  }).join();
  const bool harmed = mode == CU_STREAM_CAPTURE_MODE_GLOBAL && !relaxed;
  CUgraph graph = nullptr;
  CHECK((cuStreamEndCapture(a, &graph) != CUDA_SUCCESS) == harmed);
  CHECK(Finish().size() == (harmed ? 1 : 0));
}

TEST_CASE_METHOD(Simulator, "a context's event follows every stream, unless its call is skipped") {
  const bool skipped = GENERATE(false, true);
  const CUdeviceptr buffer = NewBuffer();
  CUevent event = Record(b);
  REQUIRE(gw_sim_hold_stream(a));
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer));
  REQUIRE(gw_sim_skip_calls(skipped ? "cuCtxRecordEvent" : nullptr));
  REQUIRE_CU(cuCtxRecordEvent(contexts[0], event));
  REQUIRE_CU(cuStreamWaitEvent(b, event, 0));
  REQUIRE_CU(Touch(b, GW_SIM_READ, buffer));
  CHECK(Finish() == (skipped ? Kinds{GW_SIM_RACE} : Kinds{}));
  CHECK_FALSE(gw_sim_skip_calls("cuNoSuchCall"));
}

TEST_CASE_METHOD(Simulator, "a capture ends with the thread whose stream it is on") {
  std::thread([&] {
    cuCtxSetCurrent(contexts[0]);
    cuStreamBeginCapture(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }).join();
  CHECK(cuCtxSynchronize() == CUDA_SUCCESS);
}

TEST_CASE_METHOD(Simulator, "reserved addresses are not freed as an allocation is") {
  constexpr size_t kSize = size_t{2} << 20;
  CUdeviceptr base = 0;
  REQUIRE_CU(cuMemAddressReserve(&base, kSize, 0, 0, 0));
  CHECK(cuMemFree(base) != CUDA_SUCCESS);
  REQUIRE_CU(cuMemAddressFree(base, kSize));
  CHECK(Finish() == Kinds{GW_SIM_INVALID_FREE});
}

TEST_CASE_METHOD(Simulator, "reserved addresses can be used only while memory is mapped to them") {
  constexpr size_t kPiece = size_t{2} << 20;
  CUdeviceptr base = 0;
  REQUIRE_CU(cuMemAddressReserve(&base, 4 * kPiece, 0, 0, 0));
  const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                          .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
  for (const size_t offset : {size_t{0}, kPiece}) {
    CUmemGenericAllocationHandle memory = 0;
    REQUIRE_CU(cuMemCreate(&memory, kPiece, &properties, 0));
    REQUIRE_CU(cuMemMap(base + offset, kPiece, 0, memory, 0));
    REQUIRE_CU(cuMemRelease(memory));
  }
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, base + kPiece - 8));
  CHECK(Finish().empty());
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, base + 2 * kPiece - 8));
  CHECK(Finish() == Kinds{GW_SIM_USE_AFTER_FREE});

  REQUIRE(gw_sim_hold_stream(a));
  REQUIRE_CU(Touch(a, GW_SIM_READ, base));
  REQUIRE_CU(cuMemUnmap(base, 2 * kPiece));
  CHECK(Finish() == Kinds{GW_SIM_USE_AFTER_FREE});
  REQUIRE_CU(cuMemAddressFree(base, 4 * kPiece));
}

TEST_CASE_METHOD(Simulator, "an older driver refuses what a later compiler made") {
  gw_sim_set_driver_version(12020);
  CUmodule module = nullptr;
  CHECK(cuModuleLoadData(&module, "\x50\xed\x55\xba") == CUDA_ERROR_INVALID_IMAGE);
  CHECK(cuModuleLoadData(&module, ".version 8.3") == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  CHECK(cuModuleLoadData(&module, ".version 8.2") == CUDA_SUCCESS);
}

}  // namespace
}  // namespace gangway::simulator_test
