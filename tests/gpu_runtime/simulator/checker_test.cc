// Each mistake is reported whichever way the timing goes, and its corrected form is not.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <future>
#include <random>
#include <sstream>
#include <thread>

#include "fixture.h"

namespace gangway::simulator_test {
namespace {

std::string Hex(uint64_t value) {
  return (std::ostringstream() << "0x" << std::hex << value).str();
}
std::string Name(CUstream stream) { return "stream " + Hex(reinterpret_cast<uintptr_t>(stream)); }

TEST_CASE_METHOD(Simulator, "a race is reported whichever stream runs first") {
  const CUdeviceptr buffer = NewBuffer();
  const bool writer_first = GENERATE(true, false);
  REQUIRE(gw_sim_hold_stream(writer_first ? b : a));
  REQUIRE_CU(cuMemsetD8Async(buffer, 0, kSize, a));
  REQUIRE_CU(Touch(b, GW_SIM_READ, buffer + 16, 2));
  REQUIRE_CU(cuStreamSynchronize(writer_first ? a : b));  // too late to order the two

  CHECK(Finish() == Kinds{GW_SIM_RACE});
  INFO(messages);
  CHECK(Mentions("race: cuMemsetD8Async"));
  CHECK(Mentions(Name(a) + " writes, and touch from cuLaunchKernel"));
  CHECK(Mentions(Name(b) + " reads, bytes [16, 24)"));
  CHECK(Mentions("256-byte device 0 buffer at " + Hex(buffer)));
}

TEST_CASE_METHOD(Simulator, "every kind of synchronisation orders two streams") {
  const CUdeviceptr buffer = NewBuffer();
  std::promise<void> called;
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer));
  SECTION("an event") { REQUIRE_CU(cuStreamWaitEvent(b, Record(a), 0)); }
  SECTION("a third stream, since destroyed") {
    CUstream middle = NewStream();
    REQUIRE_CU(cuStreamWaitEvent(middle, Record(a), 0));
    REQUIRE_CU(cuStreamWaitEvent(b, Record(middle), 0));
    REQUIRE_CU(cuStreamDestroy(middle));
  }
  SECTION("a wait for the stream") { REQUIRE_CU(cuStreamSynchronize(a)); }
  SECTION("a wait for an event") { REQUIRE_CU(cuEventSynchronize(Record(a))); }
  SECTION("a wait for the context") { REQUIRE_CU(cuCtxSynchronize()); }
  SECTION("a wait on another thread") {
    std::thread([&] { cuStreamSynchronize(a); }).join();
  }
  SECTION("a stream query") {
    while (cuStreamQuery(a) == CUDA_ERROR_NOT_READY) std::this_thread::yield();
  }
  SECTION("an event query") {
    CUevent event = Record(a);
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) std::this_thread::yield();
  }
  SECTION("a signal from a host function") {
    const CUhostFn signal = [](void* data) { static_cast<std::promise<void>*>(data)->set_value(); };
    REQUIRE_CU(cuLaunchHostFunc(a, signal, &called));
    called.get_future().wait();
  }
  REQUIRE_CU(Touch(b, GW_SIM_WRITE, buffer));
  CHECK(Finish().empty());
}

TEST_CASE_METHOD(Simulator, "an event covers only the work before its record") {
  const CUdeviceptr buffer = NewBuffer();
  CUevent early = Record(a);
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer));
  REQUIRE_CU(cuStreamWaitEvent(b, early, 0));
  REQUIRE_CU(cuEventRecord(early, a));
  REQUIRE_CU(Touch(b, GW_SIM_WRITE, buffer));
  CHECK(Finish() == Kinds{GW_SIM_RACE});
}

TEST_CASE_METHOD(Simulator, "interleaved writes do not race") {
  const CUdeviceptr buffer = NewBuffer(80'000);
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer, 10'000, 8));
  REQUIRE_CU(Touch(b, GW_SIM_WRITE, buffer + 4, 10'000, 8));
  CHECK(Finish().empty());
}

TEST_CASE_METHOD(Simulator, "the legacy stream orders blocking and per-thread streams only") {
  const CUdeviceptr buffer = NewBuffer();
  CUstream blocking = NewStream(CU_STREAM_DEFAULT);
  const auto write_on = [&](std::initializer_list<CUstream> streams) {
    for (CUstream stream : streams) REQUIRE_CU(Touch(stream, GW_SIM_WRITE, buffer));
    return Finish();
  };
  CHECK(write_on({blocking, nullptr, CU_STREAM_PER_THREAD, CU_STREAM_LEGACY, blocking}).empty());
  CHECK(write_on({nullptr, a}) == Kinds{GW_SIM_RACE});
  CHECK(write_on({blocking, CU_STREAM_PER_THREAD}) == Kinds{GW_SIM_RACE});

  std::thread([&] {
    cuCtxSetCurrent(contexts[0]);
    cuMemsetD8Async(buffer, 0, kSize, CU_STREAM_PER_THREAD);
  }).join();
  CHECK(write_on({CU_STREAM_PER_THREAD}) == Kinds{GW_SIM_RACE});
}

TEST_CASE_METHOD(Simulator, "a synchronous upload waits for its bytes only from pinned memory") {
  const CUdeviceptr buffer = NewBuffer();
  const char pageable[kSize] = {};
  REQUIRE_CU(cuMemcpyHtoD(buffer, pageable, kSize));
  REQUIRE_CU(Touch(a, GW_SIM_READ, buffer));
  CHECK(Finish() == Kinds{GW_SIM_RACE});

  REQUIRE_CU(cuMemcpyHtoD(buffer, reinterpret_cast<void*>(NewPinned()), kSize));
  REQUIRE_CU(Touch(a, GW_SIM_READ, buffer));
  CHECK(Finish().empty());
}

TEST_CASE_METHOD(Simulator, "a random program is flagged exactly when it has a race") {
  const int seed = GENERATE(range(0, 150));
  std::mt19937 random(seed);
  gw_sim_set_delays(seed, 100);
  const CUdeviceptr buffer = NewBuffer();
  const CUstream streams[] = {a, b, NewStream()};

  // The model uses bit sets: of earlier steps for order, and of 4-byte words for memory.
  struct Step {
    uint64_t words;
    bool writes;
  };
  std::vector<Step> steps;
  uint32_t after[3] = {};
  uint32_t host = 0;
  bool races = false;
  while (steps.size() < 8) {
    const size_t s = random() % 3;
    const size_t other = random() % 3;
    if (const auto choice = random() % 8; choice == 0) {
      REQUIRE_CU(cuStreamSynchronize(streams[s]));
      host |= after[s];
    } else if (choice < 5) {
      REQUIRE_CU(cuStreamWaitEvent(streams[s], Record(streams[other]), 0));
      after[s] |= after[other];
    } else {
      const unsigned first = random() % 16;
      const unsigned count = 1 + random() % 6;
      const int64_t stride = 1 + static_cast<int64_t>(random() % 3);
      Step step{0, random() % 2 == 0};
      for (unsigned i = 0; i < count; ++i) step.words |= uint64_t{1} << (first + i * stride);
      for (size_t i = 0; i < steps.size(); ++i) {
        races |= ((after[s] | host) >> i & 1) == 0 && (steps[i].words & step.words) != 0 &&
                 (steps[i].writes || step.writes);
      }
      after[s] |= 1U << steps.size();
      steps.push_back(step);
      REQUIRE_CU(Touch(streams[s], step.writes ? GW_SIM_WRITE : GW_SIM_READ, buffer + 4 * first,
                       count, 4 * stride));
    }
  }
  CAPTURE(seed);
  CHECK(Finish().empty() != races);
}

TEST_CASE_METHOD(Simulator, "a free must be ordered after the buffer's last use") {
  const bool held = GENERATE(true, false);
  const bool wait = GENERATE(true, false);
  if (held && !wait) REQUIRE(gw_sim_hold_stream(a));
  SECTION("cuMemFree") {
    const CUdeviceptr buffer = NewBuffer();
    REQUIRE_CU(Touch(a, GW_SIM_READ, buffer));
    if (wait) REQUIRE_CU(cuStreamSynchronize(a));
    REQUIRE_CU(cuMemFree(buffer));
  }
  SECTION("cuMemFreeHost") {
    const CUdeviceptr pinned = NewPinned();
    REQUIRE_CU(cuMemcpyAsync(NewBuffer(), pinned, kSize, a));
    if (wait) REQUIRE_CU(cuStreamSynchronize(a));
    REQUIRE_CU(cuMemFreeHost(reinterpret_cast<void*>(pinned)));
  }
  SECTION("cuMemFreeAsync") {
    CUdeviceptr buffer = 0;
    REQUIRE_CU(cuMemAllocAsync(&buffer, kSize, b));
    REQUIRE_CU(cuStreamWaitEvent(a, Record(b), 0));
    REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer));
    if (wait) REQUIRE_CU(cuStreamWaitEvent(b, Record(a), 0));
    REQUIRE_CU(cuMemFreeAsync(buffer, b));
    REQUIRE_CU(cuStreamSynchronize(b));
  }
  CHECK(Finish() == (wait ? Kinds{} : Kinds{GW_SIM_EARLY_FREE}));
}

TEST_CASE_METHOD(Simulator, "another stream must wait for a stream-ordered allocation") {
  CUdeviceptr buffer = 0;
  REQUIRE_CU(cuMemAllocAsync(&buffer, kSize, a));
  REQUIRE_CU(Touch(b, GW_SIM_WRITE, buffer));
  CHECK(Finish() == Kinds{GW_SIM_USE_BEFORE_ALLOC});
}

TEST_CASE_METHOD(Simulator, "what is freed or destroyed cannot be used or freed again") {
  const CUdeviceptr buffer = NewBuffer();
  if (GENERATE(true, false)) {
    REQUIRE(gw_sim_hold_stream(b));
    REQUIRE_CU(cuMemFreeAsync(buffer, b));
  } else {
    REQUIRE_CU(cuMemFree(buffer));
  }
  CHECK(NewBuffer() != buffer);
  CHECK(cuMemsetD8Async(buffer, 0, kSize, a) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemFree(buffer) == CUDA_ERROR_INVALID_VALUE);
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, buffer));
  CHECK(Finish() == Kinds{GW_SIM_USE_AFTER_FREE, GW_SIM_DOUBLE_FREE, GW_SIM_USE_AFTER_FREE});

  REQUIRE_CU(cuStreamDestroy(a));
  CHECK(cuStreamQuery(a) == CUDA_ERROR_INVALID_HANDLE);
  CHECK(cuStreamDestroy(a) == CUDA_ERROR_INVALID_HANDLE);
  CHECK(Finish() == Kinds{GW_SIM_USE_AFTER_FREE, GW_SIM_DOUBLE_FREE});
}

TEST_CASE_METHOD(Simulator, "a free needs an allocation's start, and the matching call") {
  int local = 0;
  CHECK(cuMemFree(NewBuffer() + 4) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemFree(NewPinned()) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemFreeHost(&local) == CUDA_ERROR_INVALID_VALUE);
  CHECK(Finish() == Kinds(3, GW_SIM_INVALID_FREE));
}

TEST_CASE_METHOD(Simulator, "a copy that leaves its buffer or overlaps itself is refused") {
  const CUdeviceptr buffer = NewBuffer();
  CHECK(cuMemcpyAsync(buffer + 1, NewBuffer(), kSize, a) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemsetD8Async(buffer + 1, 0, SIZE_MAX, a) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemcpyAsync(buffer + 1, buffer, 2, a) == CUDA_ERROR_INVALID_VALUE);
  CHECK(Finish() == Kinds{GW_SIM_OUT_OF_BOUNDS, GW_SIM_OUT_OF_BOUNDS, GW_SIM_RACE});
}

TEST_CASE_METHOD(Simulator, "a kernel's bad access is reported and poisons its context") {
  int32_t pageable = 0;
  CUdeviceptr address = NewBuffer();
  gw_sim_report_kind kind = GW_SIM_OUT_OF_BOUNDS;
  CUresult error = CUDA_ERROR_ILLEGAL_ADDRESS;
  SECTION("past the end") { address += 4; }
  SECTION("to pageable memory") { address = reinterpret_cast<CUdeviceptr>(&pageable); }
  SECTION("off its alignment") {
    address += 2;
    kind = GW_SIM_MISALIGNED;
    error = CUDA_ERROR_MISALIGNED_ADDRESS;
  }
  REQUIRE_CU(Touch(a, GW_SIM_WRITE, address));
  CHECK(cuStreamSynchronize(a) == error);
  CHECK(cuStreamQuery(b) == error);
  CHECK(Finish() == Kinds{kind});
}

TEST_CASE_METHOD(Simulator, "a kernel needs the right kind of access to another device's memory") {
  const bool pooled = GENERATE(true, false);
  const bool peer_access = GENERATE(true, false);
  const bool pool_access = GENERATE(true, false);
  CUmemoryPool pool = nullptr;
  CUmemPoolProps props = {};
  props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1};
  REQUIRE_CU(cuMemPoolCreate(&pool, &props));
  REQUIRE_CU(cuCtxSetCurrent(contexts[1]));
  CUdeviceptr remote = NewBuffer();
  REQUIRE_CU(cuCtxSetCurrent(contexts[0]));
  if (pooled) REQUIRE_CU(cuMemAllocFromPoolAsync(&remote, kSize, pool, a));

  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (pool_access) REQUIRE_CU(cuMemPoolSetAccess(pool, &access, 1));
  if (peer_access) REQUIRE_CU(cuCtxEnablePeerAccess(contexts[1], 0));
  REQUIRE_CU(cuMemcpyPeerAsync(NewBuffer(), contexts[0], remote, contexts[1], kSize, a));
  REQUIRE_CU(Touch(a, GW_SIM_READ, remote));
  CHECK(Finish() == ((pooled ? pool_access : peer_access) ? Kinds{} : Kinds{GW_SIM_WRONG_DEVICE}));
  REQUIRE_CU(cuMemPoolDestroy(pool));
}

TEST_CASE_METHOD(Simulator, "a missing or mismatched context is reported") {
  const CUdeviceptr buffer = NewBuffer();
  CUevent event = Record(a);
  REQUIRE_CU(cuCtxSetCurrent(contexts[1]));
  CUstream other = NewStream();
  REQUIRE_CU(cuStreamWaitEvent(other, event, 0));  // this much may cross contexts
  CHECK(cuEventRecord(event, other) == CUDA_ERROR_INVALID_HANDLE);
  CHECK(Touch(a, GW_SIM_READ, buffer) == CUDA_ERROR_INVALID_HANDLE);
  CHECK(cuMemcpyPeerAsync(NewBuffer(), contexts[0], buffer, contexts[1], kSize, other) ==
        CUDA_ERROR_INVALID_HANDLE);
  REQUIRE_CU(cuCtxPopCurrent(nullptr));
  CHECK(cuMemFree(buffer) == CUDA_ERROR_INVALID_CONTEXT);
  CHECK(cuCtxPopCurrent(nullptr) == CUDA_ERROR_INVALID_CONTEXT);
  CHECK(TakeReports() == Kinds(5, GW_SIM_WRONG_CONTEXT));
}

TEST_CASE_METHOD(Simulator, "a host function may not call the driver") {
  CUresult result = CUDA_SUCCESS;
  const CUhostFn body = [](void* out) { *static_cast<CUresult*>(out) = cuStreamQuery(nullptr); };
  REQUIRE_CU(cuLaunchHostFunc(a, body, &result));
  CHECK(Finish() == Kinds{GW_SIM_CALL_FROM_CALLBACK});
  CHECK(result == CUDA_ERROR_NOT_PERMITTED);
}

TEST_CASE_METHOD(Simulator, "a kernel with no body is reported by name") {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  REQUIRE_CU(cuModuleLoadData(&module, "any image"));
  CHECK(cuModuleGetFunction(&function, module, "softmax") == CUDA_ERROR_NOT_FOUND);
  CHECK(Finish() == Kinds{GW_SIM_UNSUPPORTED});
  CHECK(Mentions("softmax"));
}

TEST_CASE_METHOD(Simulator, "each kind of object is a leak until it is given back") {
  gw_sim_reset();  // the fixture's objects no longer count
  const CUdeviceptr buffer = NewBuffer();
  const CUdeviceptr pinned = NewPinned();
  CUstream stream = NewStream();
  CUevent event = Record(stream);
  CUdeviceptr managed = 0;
  CUdeviceptr pooled = 0;
  CUmodule module = nullptr;
  CUmemoryPool pool = nullptr;
  CUmemPoolProps props = {};
  props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  props.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  REQUIRE_CU(cuMemAllocManaged(&managed, kSize, CU_MEM_ATTACH_GLOBAL));
  REQUIRE_CU(cuModuleLoadData(&module, "any image"));
  REQUIRE_CU(cuMemPoolCreate(&pool, &props));
  REQUIRE_CU(cuMemAllocFromPoolAsync(&pooled, kSize, pool, stream));
  REQUIRE_CU(cuDevicePrimaryCtxRetain(&contexts[0], 0));
  CHECK(gw_sim_check_leaks() == 9);
  CHECK(gw_sim_report_count() == 9);
  CHECK(TakeReports() == Kinds(9, GW_SIM_LEAK));

  REQUIRE_CU(cuMemFree(buffer));
  REQUIRE_CU(cuMemFree(managed));
  REQUIRE_CU(cuMemFreeHost(reinterpret_cast<void*>(pinned)));
  REQUIRE_CU(cuMemFreeAsync(pooled, stream));
  REQUIRE_CU(cuMemPoolDestroy(pool));
  REQUIRE_CU(cuModuleUnload(module));
  REQUIRE_CU(cuEventDestroy(event));
  REQUIRE_CU(cuStreamDestroy(stream));
  REQUIRE_CU(cuDevicePrimaryCtxRelease(0));
  CHECK(gw_sim_check_leaks() == 0);
}

TEST_CASE_METHOD(Simulator, "destroying a context does not hide its leaks") {
  gw_sim_reset();
  const CUdeviceptr buffer = NewBuffer();
  REQUIRE_CU(cuDevicePrimaryCtxRelease(0));
  CHECK(gw_sim_check_leaks() == 1);
  CHECK(TakeReports() == Kinds{GW_SIM_LEAK});
  CHECK(Mentions(Hex(buffer)));
  CHECK(cuCtxSynchronize() == CUDA_ERROR_CONTEXT_IS_DESTROYED);
  CHECK(cuDevicePrimaryCtxRelease(0) == CUDA_ERROR_INVALID_CONTEXT);
  CHECK(TakeReports() == Kinds{GW_SIM_WRONG_CONTEXT, GW_SIM_DOUBLE_FREE});
  REQUIRE_CU(cuDevicePrimaryCtxRetain(&contexts[0], 0));
}

}  // namespace
}  // namespace gangway::simulator_test
