// The simulator behaves as cuda.h says, and fails when a test asks it to.
#include <unistd.h>

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <cerrno>
#include <numeric>
#include <thread>

#include "../../../gpu_runtime/src/kernels/bodies.h"
#include "fixture.h"

namespace gangway::simulator_test {
namespace {

template <typename T>
T* As(CUdeviceptr address) {
  return reinterpret_cast<T*>(address);
}

template <typename Args>
CUresult Launch(const char* name, CUstream stream, Args args) {
  void* params[] = {&args};
  return cuLaunchKernel(Simulator::Function(name), 5, 1, 1, kernels::kBlockThreads, 1, 1, 0, stream,
                        params, nullptr);
}

template <typename Function>
Function* Find(const char* name, int version, cuuint64_t flags = CU_GET_PROC_ADDRESS_DEFAULT) {
  void* address = nullptr;
  REQUIRE_CU(cuGetProcAddress(name, &address, version, flags, nullptr));
  return reinterpret_cast<Function*>(address);
}

void SetFlag(void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; }

TEST_CASE("cuGetProcAddress gives the signature of the version asked for") {
  CHECK(Find<decltype(cuMemAlloc)>("cuMemAlloc", 12000) == &cuMemAlloc);
  CHECK(Find<decltype(cuCtxGetDevice)>("cuCtxGetDevice", 12000) == &cuCtxGetDevice);
  CHECK(Find<decltype(cuCtxGetDevice_v2)>("cuCtxGetDevice", 13000) == &cuCtxGetDevice_v2);
  CHECK(Find<decltype(gw_sim_register_kernel)>("gw_sim_register_kernel", 12000) ==
        &gw_sim_register_kernel);

  void* address = &address;
  CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SUCCESS;
  REQUIRE_CU(cuGetProcAddress("cuArrayCreate", &address, 12000, 0, &status));
  CHECK(address == nullptr);
  CHECK(status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  REQUIRE_CU(cuGetProcAddress("cuMemAllocAsync", &address, 11000, 0, &status));
  CHECK(status == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
  CHECK(cuGetProcAddress("cuInit", &address, 99000, 0, &status) == CUDA_ERROR_INVALID_VALUE);

  const char* name = nullptr;
  REQUIRE_CU(cuGetErrorName(CUDA_ERROR_NOT_READY, &name));
  CHECK(std::string(name) == "CUDA_ERROR_NOT_READY");
}

TEST_CASE_METHOD(Simulator, "a per-thread entry point takes the null stream to be the thread's") {
  auto* fill = Find<decltype(cuMemsetD8Async)>("cuMemsetD8Async", 12000,
                                               CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  REQUIRE(gw_sim_hold_stream(CU_STREAM_PER_THREAD));
  REQUIRE_CU(fill(NewBuffer(), 0, kSize, nullptr));
  CHECK(cuStreamQuery(CU_STREAM_PER_THREAD) == CUDA_ERROR_NOT_READY);
  CHECK(cuStreamQuery(NewStream(CU_STREAM_DEFAULT)) == CUDA_SUCCESS);
}

TEST_CASE_METHOD(Simulator, "each thread has its own stack of contexts") {
  CUdevice device = -1;
  CUcontext seen = contexts[0];
  REQUIRE_CU(cuCtxPushCurrent(contexts[1]));
  std::thread([&] { cuCtxGetCurrent(&seen); }).join();
  CHECK(seen == nullptr);
  REQUIRE_CU(cuCtxGetDevice(&device));
  CHECK(device == 1);
  REQUIRE_CU(cuStreamGetCtx(a, &seen));
  CHECK(seen == contexts[0]);
  REQUIRE_CU(cuCtxPopCurrent(&seen));
  CHECK(seen == contexts[1]);
  REQUIRE_CU(cuCtxGetDevice(&device));
  CHECK(device == 0);
}

TEST_CASE_METHOD(Simulator, "the host can address pinned memory but not device memory") {
  // The kernel's read of a system call's argument faults with an error rather than a signal.
  int pipe_ends[2];
  REQUIRE(pipe(pipe_ends) == 0);
  CHECK(write(pipe_ends[1], As<char>(NewPinned()), 1) == 1);
  const char* device = As<char>(NewBuffer());
  const bool faulted = write(pipe_ends[1], device, 1) == -1 && errno == EFAULT;
  CHECK(faulted);
  close(pipe_ends[0]);
  close(pipe_ends[1]);
}

TEST_CASE_METHOD(Simulator, "pointer attributes say where the bytes are") {
  unsigned type = 9;
  unsigned is_managed = 9;
  int device = 9;
  CUdeviceptr start = 0;
  size_t size = 0;
  const auto query = [&](CUdeviceptr address) {
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void* values[] = {&type, &is_managed, &device, &start, &size};
    REQUIRE_CU(cuPointerGetAttributes(5, attributes, values, address));
  };
  REQUIRE_CU(cuCtxSetCurrent(contexts[1]));
  const CUdeviceptr buffer = NewBuffer();
  query(buffer + 100);
  CHECK((type == CU_MEMORYTYPE_DEVICE && is_managed == 0 && device == 1));
  CHECK((start == buffer && size == kSize));
  query(NewPinned());
  CHECK(type == CU_MEMORYTYPE_HOST);
  CUdeviceptr managed = 0;
  REQUIRE_CU(cuMemAllocManaged(&managed, kSize, CU_MEM_ATTACH_GLOBAL));
  query(managed);
  CHECK(is_managed == 1);
  query(reinterpret_cast<CUdeviceptr>(&size));
  CHECK(type == 0);
  CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, buffer + kSize) ==
        CUDA_ERROR_INVALID_VALUE);
}

TEST_CASE_METHOD(Simulator, "a held stream stops its own work and what waits for it") {
  std::atomic<bool> ran = false;
  REQUIRE(gw_sim_hold_stream(a));
  CUevent start = Record(a);
  REQUIRE_CU(cuStreamWaitEvent(b, start, 0));
  REQUIRE_CU(cuLaunchHostFunc(b, SetFlag, &ran));
  CUevent end = Record(b);
  REQUIRE_CU(cuEventSynchronize(Record(NewStream())));
  float milliseconds = -1;
  CHECK(cuEventElapsedTime(&milliseconds, start, end) == CUDA_ERROR_NOT_READY);
  CHECK_FALSE(ran);

  REQUIRE(gw_sim_release_stream(a));
  REQUIRE_CU(cuEventSynchronize(end));
  CHECK(ran);
  REQUIRE_CU(cuEventElapsedTime(&milliseconds, start, end));
  CHECK(milliseconds >= 0);
}

TEST_CASE_METHOD(Simulator, "an upload reads pageable memory at once and pinned memory later") {
  const CUdeviceptr buffer = NewBuffer();
  char pageable = 1;
  char* pinned = As<char>(NewPinned());
  *pinned = 1;
  REQUIRE(gw_sim_hold_stream(a));
  REQUIRE_CU(cuMemcpyHtoDAsync(buffer, &pageable, 1, a));
  REQUIRE_CU(cuMemcpyHtoDAsync(buffer + 1, pinned, 1, a));
  pageable = *pinned = 2;
  REQUIRE(gw_sim_release_stream(a));
  char result[2] = {};
  REQUIRE_CU(cuMemcpyDtoHAsync(result, buffer, 2, a));  // blocks: its destination is pageable
  CHECK(result[0] == 1);
  CHECK(result[1] == 2);
}

TEST_CASE_METHOD(Simulator, "the built-in kernels run on device, pinned and managed memory") {
  constexpr int64_t kCount = 10'003;
  CUdeviceptr managed = 0;
  REQUIRE_CU(cuMemAllocManaged(&managed, 4 * kCount, CU_MEM_ATTACH_GLOBAL));
  auto* input = As<float>(managed);
  auto* sum = As<float>(NewBuffer(4 * kCount));
  auto* output = As<float>(NewPinned(4 * kCount));
  std::iota(input, input + kCount, 0.0F);

  REQUIRE(gw_sim_hold_stream(a));  // so the parameters are gone before the kernels run
  REQUIRE_CU(Launch("gw_add_f32", a, kernels::ElementwiseArgs{input, input, sum, kCount / 4, 3}));
  const kernels::GatherArgs reverse{
      .from = reinterpret_cast<char*>(sum + kCount - 1),
      .to = reinterpret_cast<char*>(output),
      .count = kCount,
      .wide = true,
      .walk = {2, {{kernels::Divisor::Of(kCount), -4, 4}, {kernels::Divisor::Of(1)}}}};
  REQUIRE_CU(Launch("gw_gather_4", a, reverse));
  CHECK(Finish().empty());
  int wrong = 0;
  for (int64_t i = 0; i < kCount; ++i) wrong += output[i] != 2 * input[kCount - 1 - i] ? 1 : 0;
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(Simulator, "a thousand kernels take turns on two streams") {
  const CUdeviceptr counter = NewBuffer();
  REQUIRE_CU(cuMemsetD8Async(counter, 0, 4, a));
  for (int i = 0; i < 1000; ++i) {
    REQUIRE_CU(cuStreamWaitEvent(b, Record(a), 0));
    REQUIRE_CU(Touch(b, GW_SIM_WRITE, counter, 1));
    std::swap(a, b);
  }
  int32_t total = 0;
  REQUIRE_CU(cuMemcpyDtoHAsync(&total, counter, 4, a));
  CHECK(total == 1000);
}

TEST_CASE_METHOD(Simulator, "threads make and drop streams and memory at the same time") {
  gw_sim_reset();
  std::atomic<int> failures = 0;
  const auto work = [&](int device) {
    const auto check = [&](CUresult result) { failures += result == CUDA_SUCCESS ? 0 : 1; };
    check(cuCtxSetCurrent(contexts[device]));
    for (int i = 0; i < 100; ++i) {
      CUstream stream = nullptr;
      CUdeviceptr buffer = 0;
      unsigned char value = 0;
      check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
      check(cuMemAllocAsync(&buffer, kSize, stream));
      check(cuMemsetD8Async(buffer, i, kSize, stream));
      check(cuMemcpyDtoHAsync(&value, buffer, 1, stream));
      check(cuMemFreeAsync(buffer, stream));
      if (i % 4 != 0) check(cuStreamSynchronize(stream));
      check(cuStreamDestroy(stream));
      failures += value == i ? 0 : 1;
    }
  };
  {
    const std::jthread threads[] = {std::jthread(work, 0), std::jthread(work, 0),
                                    std::jthread(work, 1)};
  }
  CHECK(failures == 0);
  CHECK(gw_sim_check_leaks() == 0);
}

TEST_CASE_METHOD(Simulator, "the chosen call fails once and has no effect") {
  gw_sim_reset();
  CHECK_FALSE(gw_sim_fail_call("cuMemFre", 1, CUDA_ERROR_UNKNOWN));
  REQUIRE(gw_sim_fail_call(GENERATE(true, false) ? "cuMemFree" : nullptr, 2, CUDA_ERROR_UNKNOWN));
  REQUIRE_CU(cuMemFree(0));
  CHECK(gw_sim_failed_call() == nullptr);
  CHECK(cuMemFree(0) == CUDA_ERROR_UNKNOWN);
  CHECK(std::string(gw_sim_failed_call()) == "cuMemFree");

  REQUIRE(gw_sim_fail_call("cuMemFree", 1, CUDA_ERROR_UNKNOWN));
  const CUdeviceptr buffer = NewBuffer();
  CHECK(cuMemFree(buffer) == CUDA_ERROR_UNKNOWN);
  REQUIRE_CU(cuMemFree(buffer));
  CHECK(gw_sim_call_count("cuMemFree") == 4);
  CHECK(gw_sim_call_count(nullptr) == 5);
}

TEST_CASE_METHOD(Simulator, "memory whose free is queued is available to that stream alone") {
  CUdeviceptr buffer = 0;
  size_t available = 0;
  size_t total = 0;
  REQUIRE_CU(cuMemGetInfo(&available, &total));
  REQUIRE(gw_sim_cap_memory(0, total - available + kSize));
  REQUIRE(gw_sim_hold_stream(a));
  REQUIRE_CU(cuMemAllocAsync(&buffer, kSize, a));
  REQUIRE_CU(cuMemFreeAsync(buffer, a));
  CHECK(cuMemAllocAsync(&buffer, 1, b) == CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(cuMemAlloc(&buffer, SIZE_MAX) == CUDA_ERROR_OUT_OF_MEMORY);
  REQUIRE_CU(cuMemAllocAsync(&buffer, kSize, a));
  CHECK(cuMemAllocAsync(&buffer, 1, a) == CUDA_ERROR_OUT_OF_MEMORY);
  REQUIRE_CU(cuMemFreeAsync(buffer, a));
  CHECK(Finish().empty());
  REQUIRE_CU(cuMemAlloc(&buffer, kSize));
}

TEST_CASE_METHOD(Simulator, "peer access can be withheld") {
  int offered = 0;
  REQUIRE_CU(cuDeviceCanAccessPeer(&offered, 0, 1));
  CHECK(offered == 1);
  gw_sim_offer_peer_access(false);
  REQUIRE_CU(cuDeviceCanAccessPeer(&offered, 0, 1));
  CHECK(offered == 0);
  CHECK(cuCtxEnablePeerAccess(contexts[1], 0) == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
}

TEST_CASE_METHOD(Simulator, "a poisoned context drops its work, fails its waits, and cleans up") {
  gw_sim_reset();
  constexpr CUresult kError = CUDA_ERROR_LAUNCH_FAILED;
  std::atomic<bool> ran = false;
  const CUdeviceptr buffer = NewBuffer();
  const CUdeviceptr pinned = NewPinned();
  CUdeviceptr pooled = 0;
  REQUIRE_CU(cuMemcpyAsync(buffer, pinned, kSize, b));
  REQUIRE(gw_sim_hold_stream(a));
  REQUIRE_CU(cuMemAllocAsync(&pooled, kSize, a));
  REQUIRE_CU(cuMemFreeAsync(pooled, a));
  REQUIRE_CU(cuLaunchHostFunc(a, SetFlag, &ran));
  CUevent event = Record(a);
  REQUIRE_CU(cuCtxPushCurrent(contexts[1]));
  const bool other_waits = GENERATE(false, true);
  if (other_waits) REQUIRE_CU(cuStreamWaitEvent(nullptr, event, 0));

  CUresult waited = CUDA_SUCCESS;
  std::thread waiter([&] { waited = cuEventSynchronize(event); });
  while (gw_sim_call_count("cuEventSynchronize") == 0) std::this_thread::yield();
  CHECK(gw_sim_poison_context(0, kError));
  waiter.join();
  CHECK(waited == kError);
  CHECK(cuCtxSynchronize() == (other_waits ? kError : CUDA_SUCCESS));
  REQUIRE_CU(cuCtxPopCurrent(nullptr));

  CHECK(cuCtxSynchronize() == kError);
  CHECK(cuEventQuery(event) == kError);
  CHECK(cuLaunchHostFunc(b, SetFlag, &ran) == kError);
  CHECK(cuMemFreeAsync(buffer, a) == kError);
  CHECK(cuMemFreeHost(As<void>(pinned)) == kError);
  CHECK(cuEventDestroy(event) == kError);
  CHECK(gw_sim_check_leaks() == 0);
  CHECK(TakeReports().empty());

  SECTION("until a reset") { gw_sim_reset(); }
  SECTION("until its last release") {
    REQUIRE_CU(cuDevicePrimaryCtxRelease(0));
    REQUIRE_CU(cuDevicePrimaryCtxRetain(&contexts[0], 0));
  }
  CHECK(cuCtxSynchronize() == CUDA_SUCCESS);
  CHECK_FALSE(ran);
}

}  // namespace
}  // namespace gangway::simulator_test
