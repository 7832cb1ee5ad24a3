// What the device allocator keeps, and what an op costs in driver calls.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

// A multiple of the chunks in which a real pool grows.
constexpr size_t kRetained = size_t{256} << 20;

TEST_CASE("freed memory is kept up to retained_bytes, however much is live") {
  const GpuTest test({.retained_bytes = kRetained});
  const Ref<Stream> stream = Ok(test.gpu->CreateStream(kGpu0));
  const Ref<Allocator> allocator = Ok(test.gpu->DeviceAllocator(kGpu0));
  const auto allocate = [&](size_t size) {
    return Ok(Buffer::Allocate(size, allocator, stream.get()));
  };
  const Ref<Buffer> weights = allocate(2 * kRetained);
  const auto idle_bytes = [&] {
    test.gpu->Reclaim();
    Ok(stream->Synchronize());
    CUmemoryPool pool = nullptr;
    cuuint64_t reserved = 0;
    Ok(stream->Submit({}, [&] {
      reinterpret_cast<decltype(&cuPointerGetAttribute)>(test.EntryPoint("cuPointerGetAttribute"))(
          &pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
          reinterpret_cast<CUdeviceptr>(weights->data()));
      reinterpret_cast<decltype(&cuMemPoolGetAttribute)>(test.EntryPoint("cuMemPoolGetAttribute"))(
          pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
      return absl::OkStatus();
    }));
    REQUIRE(reserved >= weights->size());
    return reserved - weights->size();
  };
  allocate(kRetained / 2);
  CHECK(idle_bytes() >= kRetained / 2);
  allocate(4 * kRetained);
  CHECK(idle_bytes() <= kRetained);
}

TEST_CASE_METHOD(SimulatorTest, "a native op makes four driver calls, or five on your stream") {
  const bool adopted = GENERATE(false, true);
  const Ref<Stream> own = Ok(gpu->CreateStream(kGpu0));
  const Ref<Stream> stream = adopted ? Ok(gpu->AdoptStream(kGpu0, own->native())) : own;
  const auto runtime = NewRuntime({}, {.streams = {stream}});
  const TensorHandle x = Upload(*runtime, Iota({256}));
  Ok(runtime->Synchronize());
  const auto calls_of_an_op = [&] {
    const uint64_t before = gw_sim_call_count(nullptr);
    Ok(Now(*runtime, "tf.AddV2", {x, x}).Await());
    LetReleasesRun(*stream);
    return gw_sim_call_count(nullptr) - before;
  };
  for (int i = 0; i < 3; ++i) calls_of_an_op();
  CHECK(calls_of_an_op() == (adopted ? 5 : 4));
}

TEST_CASE_METHOD(SimulatorTest, "a freed block goes only to the stream that it was freed on") {
  const Ref<Allocator> allocator = Ok(gpu->DeviceAllocator(kGpu0));
  const Ref<Stream> first = Ok(gpu->CreateStream(kGpu0));
  const Ref<Stream> second = Ok(gpu->CreateStream(kGpu0));
  const void* freed = Ok(Buffer::Allocate(64, allocator, first.get()))->data();
  LetReleasesRun(*first);
  CHECK(Ok(Buffer::Allocate(64, allocator, second.get()))->data() != freed);
  CHECK(Ok(Buffer::Allocate(64, allocator, first.get()))->data() == freed);
}

}  // namespace
}  // namespace gangway::test
