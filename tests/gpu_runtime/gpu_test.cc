// Opening a driver, and its streams, allocators and foreign memory.
#include <cuda.h>
#include <dlfcn.h>

#include <catch2/generators/catch_generators.hpp>
#include <filesystem>

#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

TEST_CASE("a driver that cannot be used is an error that gives the remedy") {
  Fails(Gpu::Open({.driver = "/no/such/libcuda.so"}),
        {"/no/such/libcuda.so", "GANGWAY_CUDA_DRIVER=simulated"});
  Fails(Gpu::Open({.driver = "libm.so.6"}), {"cuGetProcAddress"});
  Fails(Gpu::Open({.driver = "simulated", .staging_bytes = 1}), {"staging_bytes", "at least"});
}

// The simulator, with one entry point replaced.
absl::StatusOr<Ref<Gpu>> OpenLesserDriver(std::string_view entry_point, void* replacement) {
  static std::pair<std::string_view, void*> replaced;
  replaced = {entry_point, replacement};
  const std::string path = std::filesystem::read_symlink("/proc/self/exe")
                               .replace_filename("libgangway_forwarding_driver.so");
  void* library = dlopen(path.c_str(), RTLD_NOW);
  REQUIRE(library != nullptr);
  *static_cast<decltype(&cuGetProcAddress)*>(dlsym(library, "gw_test_lookup")) =
      [](const char* name, void** function, int version, cuuint64_t flags,
         CUdriverProcAddressQueryResult* status) {
        const CUresult result = cuGetProcAddress(name, function, version, flags, status);
        if (name == replaced.first) *function = replaced.second;
        return result;
      };
  return Gpu::Open({.driver = path});
}

TEST_CASE_METHOD(SimulatorTest, "a driver for any CUDA 12 runs the kernels and the exports") {
  const int version = GENERATE(12000, 12040, 12090);
  gw_sim_set_driver_version(version);
  gpu = Ok(Gpu::Open({.driver = "simulated"}));
  const auto runtime = NewRuntime({"reference"});
  const TensorHandle x = Upload(*runtime, Iota({3}));
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(x));
  const TensorHandle y = Queue(*runtime, "tf.Relu", {x});
  exported->deleter(exported);
  // Before 12.5, only a wait on the host covers all the streams that the consumer may have used.
  CHECK(runtime->report().host_syncs == (version < 12050 ? 1 : 0));
  const TensorHandle sum = Queue(*runtime, "ref.Add", {y, y});
  CHECK(Read(*runtime, sum) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest, "a GPU that cannot be used is told apart from having none") {
  const auto open_with = [](CUresult error) {
    REQUIRE(gw_sim_fail_call("cuInit", 1, error));
    return Gpu::Open({.driver = "simulated"}).status();
  };
  CHECK(absl::IsUnavailable(open_with(CUDA_ERROR_NO_DEVICE)));
  CHECK(absl::IsUnavailable(Gpu::Open({.driver = "/no/such/libcuda.so"}).status()));
  const absl::Status mismatch = open_with(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
  CHECK(absl::IsFailedPrecondition(mismatch));
  Fails(mismatch, {"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "nvidia-smi"});

  gw_sim_set_driver_version(11080);
  const absl::Status old = Gpu::Open({.driver = "simulated"}).status();
  CHECK(absl::IsFailedPrecondition(old));
  Fails(old, {"CUDA 11.8", "CUDA 12"});
}

TEST_CASE_METHOD(SimulatorTest, "managed memory is refused without concurrent access") {
  const auto attribute = [](int* out, CUdevice_attribute which, CUdevice device) {
    const CUresult result = cuDeviceGetAttribute(out, which, device);
    if (which == CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) *out = 0;
    return result;
  };
  const Ref<Gpu> lesser =
      Ok(OpenLesserDriver("cuDeviceGetAttribute", reinterpret_cast<void*>(+attribute)));
  Fails(lesser->ManagedAllocator(kGpu0), {"gpu:0", "device or pinned memory"});
  const Ref<Buffer> managed = Ok(Buffer::Allocate(8, Ok(gpu->ManagedAllocator(kGpu0))));
  Fails(lesser->Locate(managed->data(), 8), {"gpu:0", "device or pinned memory"});
}

TEST_CASE_METHOD(SimulatorTest, "a query that fails does not pass for finished work") {
  const auto query = [](CUevent) { return CUDA_ERROR_UNKNOWN; };
  const Releases releases;
  const Ref<Gpu> flaky = Ok(OpenLesserDriver("cuEventQuery", reinterpret_cast<void*>(+query)));
  const Ref<Stream> stream = Ok(flaky->CreateStream(kGpu0));
  const Ref<Buffer> memory = Ok(Buffer::Allocate(8, Ok(gpu->ManagedAllocator(kGpu0))));
  Hold hold(stream);
  Ok(stream->Submit(
      {{Ok(flaky->Adopt(const_cast<void*>(memory->data()), 8, releases.Owner())).get(),
        Access::kWrite}},
      absl::OkStatus));
  while (DriverWaits() == 0 && releases.count() == 0) std::this_thread::yield();
  CHECK(releases.count() == 0);
  hold.Release();
  flaky->Reclaim();
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(SimulatorTest, "without memory pools, only the default allocator fails") {
  const auto runtime = NewRuntime();
  const TensorHandle x = Upload(*runtime, Iota({3}));
  REQUIRE(gw_sim_fail_call("cuMemPoolCreate", 1, CUDA_ERROR_NOT_SUPPORTED));
  Fails(runtime->Get<DenseGpuTensor>(x, {.device = kGpu1}),
        {"gpu:1", "RuntimeOptions::allocators"});
  const CallOptions own = {.device = kGpu1, .allocator = Ok(gpu->ManagedAllocator(kGpu1))};
  const TensorHandle there = Queue(*runtime, "tf.AddV2", {x, x}, own);
  CHECK(Read(*runtime, Upload(*runtime, there)) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(SimulatorTest, "a copy between GPUs is staged if they cannot become peers") {
  const auto runtime = NewRuntime();
  const TensorHandle x = Upload(*runtime, Iota({3}));
  REQUIRE(
      gw_sim_fail_call("cuCtxEnablePeerAccess", 1,
                       GENERATE(CUDA_ERROR_TOO_MANY_PEERS, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)));
  for (int i = 0; i < 2; ++i) CHECK(Read(*runtime, Upload(*runtime, x, kGpu1)) == Floats{0, 1, 2});
  CHECK(gw_sim_call_count("cuMemcpyPeerAsync") == 0);
}

TEST_CASE_METHOD(GpuTest, "work on a null buffer is refused") {
  Fails(Ok(gpu->CreateStream(kGpu0))->Submit({{nullptr, Access::kRead}}, absl::OkStatus), {"null"});
}

TEST_CASE_METHOD(GpuTest, "a device that is not one of the GPUs is an error") {
  const auto runtime = NewRuntime();
  for (const Device device : {Device::Gpu(gpu->num_devices()), Device::Gpu(-1), Device::Cpu()}) {
    const std::string name = device.ToString();
    Fails(gpu->DeviceName(device), {name});
    Fails(gpu->CreateStream(device), {name});
    Fails(gpu->DeviceAllocator(device), {name});
    Fails(runtime->Get<DenseGpuTensor>(Iota({1}), {.device = device}), {name});
  }
}

TEST_CASE_METHOD(SimulatorTest, "a device is set up only when it is first used") {
  const auto runtime = NewRuntime();
  CHECK(gw_sim_call_count("cuDevicePrimaryCtxRetain") == 0);
  Fetch(*runtime, Upload(*runtime, Iota({1}), kGpu1));
  CHECK(gw_sim_call_count("cuDevicePrimaryCtxRetain") == 1);
}

TEST_CASE_METHOD(GpuTest, "adopted memory is where the driver says it is") {
  const Ref<Stream> stream = Ok(gpu->CreateStream(Device::Gpu(gpu->num_devices() - 1)));
  for (const Ref<Allocator>& allocator :
       {Ok(gpu->DeviceAllocator(stream->device())), Ok(gpu->ManagedAllocator(stream->device())),
        Ok(gpu->PinnedAllocator())}) {
    const MemoryInfo& info = allocator->info();
    CAPTURE(Name(info.kind));
    const Ref<Buffer> block =
        Ok(Buffer::Allocate(256, allocator, info.device.is_gpu() ? stream.get() : nullptr));
    char* inside = static_cast<char*>(const_cast<void*>(block->data())) + 56;
    const Ref<Buffer> adopted = Ok(gpu->Adopt(inside, 200, block, Access::kRead));
    CHECK(adopted->device() == info.device);
    CHECK(adopted->memory_kind() == info.kind);
    CHECK(adopted->read_only());
    Fails(stream->Submit({{adopted.get(), Access::kWrite}}, absl::OkStatus), {"read-only"});

    const Releases releases;
    Fails(gpu->Adopt(inside, size_t{1} << 40, releases.Owner()), {"past the end"});
    CHECK(releases.count() == 1);
  }
  int pageable = 0;
  Fails(gpu->Locate(&pageable, sizeof(pageable)), {"not device, managed or pinned"});
}

TEST_CASE_METHOD(GpuTest, "a tensor's type must match its memory") {
  const DenseGpuTensor on_gpu = Upload(*NewRuntime(), Iota({2}));
  Fails(DenseHostTensor::From(on_gpu), {"gpu:0"});
  Fails(DenseGpuTensor::From(Iota({2})), {"host memory"});
  Fails(Buffer::Allocate(8, Ok(gpu->DeviceAllocator(kGpu0))), {"Pass a stream"});
}

TEST_CASE_METHOD(SimulatorTest, "a tensor outlives its runtime and its Gpu") {
  {
    const DenseGpuTensor tensor = Upload(*NewRuntime(), Iota({3}));
    gpu = Ok(Gpu::Open({.driver = "simulated"}));
    CHECK(Read(*NewRuntime(), tensor) == Floats{0, 1, 2});
  }
  gpu = nullptr;
  // Nothing is left to wait on for the first Gpu, which closes once the tensor has been freed.
  while (gw_sim_call_count("cuDevicePrimaryCtxRelease") < 2) std::this_thread::yield();
}

TEST_CASE_METHOD(SimulatorTest, "only a stream that Gangway can use is adopted") {
  const Ref<Stream> other = Ok(gpu->CreateStream(kGpu1));
  const Releases releases;
  Fails(gpu->AdoptStream(kGpu0, other->native(), releases.Owner()), {"primary context", "gpu:0"});
  Fails(gpu->AdoptStream(kGpu0, CU_STREAM_PER_THREAD, releases.Owner()), {"per-thread"});
  CHECK(releases.count() == 2);
}

TEST_CASE_METHOD(GpuTest, "a runtime works on the legacy default stream") {
  const auto runtime = NewRuntime({}, {.streams = {Ok(gpu->AdoptStream(kGpu0, nullptr))}});
  const TensorHandle x = Upload(*runtime, Iota({3}));
  const TensorHandle sum =
      Queue(*runtime, "tf.AddV2", {x, x}, {.stream = Ok(gpu->CreateStream(kGpu0))});
  CHECK(Read(*runtime, Queue(*runtime, "tf.Mul", {sum, x})) == Floats{0, 2, 8});
}

TEST_CASE_METHOD(SimulatorTest, "an embedder's stream and allocator replace Gangway's") {
  const bool per_call = GENERATE(false, true);
  const Ref<Stream> own = Ok(gpu->CreateStream(kGpu0));
  const auto arena = MakeRef<Arena>(*gpu, 4);
  const Releases releases;
  {
    const Ref<Stream> stream = Ok(gpu->AdoptStream(kGpu0, own->native(), releases.Owner()));
    CallOptions options = {.device = kGpu0};
    RuntimeOptions defaults;
    if (per_call) {
      options.stream = stream;
      options.allocator = arena;
    } else {
      defaults = {.streams = {stream}, .allocators = {arena}};
    }
    const auto runtime = NewRuntime({}, defaults);
    const uint64_t streams = gw_sim_call_count("cuStreamCreate");
    const uint64_t allocations = gw_sim_call_count("cuMemAllocFromPoolAsync");

    Hold hold(own);
    const TensorHandle x = Ok(runtime->Get<DenseGpuTensor>(Iota({3}), options));
    const TensorHandle sum = Queue(*runtime, "tf.AddV2", {x, x}, options);
    CHECK(arena->in_use() == 2);
    const TensorHandle result =
        runtime->Convert(sum, kTypeOf<DenseHostTensor>, {.stream = options.stream});
    CHECK_FALSE(result.IsReady());
    hold.Release();
    CHECK(Read(*runtime, result) == Floats{0, 2, 4});
    CHECK(gw_sim_call_count("cuStreamCreate") == streams);
    CHECK(gw_sim_call_count("cuMemAllocFromPoolAsync") == allocations);
  }
  gpu->Reclaim();
  CHECK(arena->in_use() == 0);
}

TEST_CASE_METHOD(SimulatorTest,
                 "an adopted stream's owner lasts as long as a buffer that used it") {
  const Releases releases;
  {
    const auto own = std::make_shared<Ref<Stream>>(Ok(gpu->CreateStream(kGpu0)));
    Ref<Stream> stream = Ok(gpu->AdoptStream(kGpu0, (*own)->native(), releases.Owner(own)));
    const auto buffer = Ok(Buffer::Allocate(8, Ok(gpu->DeviceAllocator(kGpu0)), stream.get()));
    stream = nullptr;
    CHECK(releases.count() == 0);
  }
  gpu->Reclaim();
  CHECK(releases.count() == 1);
}

}  // namespace
}  // namespace gangway::test
