// Fails each driver call of a representative run in turn.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "gangway/views.h"
#include "host_runtime/internal/base/status.h"
#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

// The test checks that the run calls nothing else.
constexpr std::string_view kEntryPoints =
    "cuCtxEnablePeerAccess cuCtxPopCurrent cuCtxPushCurrent cuCtxSynchronize cuDeviceCanAccessPeer "
    "cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDevicePrimaryCtxRelease "
    "cuDevicePrimaryCtxRetain cuDriverGetVersion "
    "cuEventCreate cuEventDestroy cuEventQuery cuEventRecord "
    "cuEventSynchronize cuInit cuLaunchKernel cuMemAllocAsync cuMemAllocFromPoolAsync "
    "cuMemAllocManaged cuMemFree cuMemFreeAsync cuMemFreeHost cuMemHostAlloc cuMemPoolCreate "
    "cuMemPoolDestroy cuMemPoolSetAccess cuMemPoolSetAttribute cuMemcpyAsync cuMemcpyPeerAsync "
    "cuModuleGetFunction cuModuleLoadData cuModuleUnload cuPointerGetAttributes cuStreamCreate "
    "cuStreamDestroy cuStreamGetCtx cuStreamIsCapturing cuStreamSynchronize cuStreamWaitEvent "
    "cuThreadExchangeStreamCaptureMode";

// The ABI's `release` and `destroy` return nothing, so the reference plugin repeats these quietly.
bool PluginCleansUpWith(std::string_view entry_point) {
  return absl::StrContains(
      "cuCtxPopCurrent cuCtxPushCurrent cuDevicePrimaryCtxRelease cuEventDestroy cuMemFreeAsync "
      "cuModuleUnload cuStreamDestroy cuStreamSynchronize",
      entry_point);
}

bool TakesMemory(std::string_view entry_point) {
  return absl::StrContains(entry_point, "Alloc") || entry_point.ends_with("Create") ||
         absl::StrContains("cuDevicePrimaryCtxRetain cuLaunchKernel cuModuleLoadData", entry_point);
}

struct SweptRun {
  // From opening the driver to closing it. Makes no assertion about the driver's calls.
  absl::StatusOr<Floats> operator()() {
    const auto count = [this](const absl::Status& /*error*/) { ++background_errors; };
    GW_ASSIGN_OR_RETURN(
        const Ref<Gpu> gpu,
        Gpu::Open({.driver = "simulated", .staging_bytes = 512, .on_background_error = count}));
    absl::StatusOr<Floats> result = Compute(gpu);
    gpu->Reclaim();
    return result;
  }

  absl::StatusOr<Floats> Compute(const Ref<Gpu>& gpu) {
    GW_ASSIGN_OR_RETURN(const auto runtime, Runtime::Create({.gpu = gpu}));
    if (with_plugin) GW_RETURN_IF_ERROR(runtime->LoadPlugin("reference"));
    GW_ASSIGN_OR_RETURN(const Ref<Stream> own, gpu->CreateStream(kGpu0));
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream,
                        gpu->AdoptStream(kGpu0, own->native(), std::make_shared<Ref<Stream>>(own)));
    GW_ASSIGN_OR_RETURN(const Ref<Allocator> managed, gpu->ManagedAllocator(kGpu1));

    // Two chunks up, and then the same memory as a foreign owner's.
    GW_ASSIGN_OR_RETURN(const auto uploaded, runtime->Get<DenseGpuTensor>(Iota({3, 3})));
    GW_RETURN_IF_ERROR(runtime->Synchronize());
    ++owners;
    GW_ASSIGN_OR_RETURN(Ref<Buffer> foreign,
                        gpu->Adopt(const_cast<void*>(uploaded.data()), uploaded.size_bytes(),
                                   releases.Owner(std::make_shared<DenseGpuTensor>(uploaded))));
    GW_ASSIGN_OR_RETURN(const auto x, DenseGpuTensor::Create(std::move(foreign), uploaded.dtype(),
                                                             uploaded.layout()));

    const TensorHandle transposed = runtime->Convert(Permute(x, {1, 0}), kTypeOf<DenseGpuTensor>,
                                                     {.copy = CopyPolicy::kAlways});
    const TensorHandle sum = runtime->Execute(with_plugin ? "ref.Add" : "tf.AddV2", {x, transposed},
                                              {}, {.stream = stream})[0];
    const TensorHandle moved =
        runtime->Execute("tf.Relu", {sum}, {}, {.device = kGpu1, .allocator = managed})[0];
    GW_RETURN_IF_ERROR(runtime->Get<DenseHostTensor>(moved).status());
    GW_ASSIGN_OR_RETURN(const auto result,
                        runtime->Get<DenseHostTensor>(runtime->Execute("tf.Relu", {moved})[0]));
    GW_RETURN_IF_ERROR(runtime->Synchronize());
    return result.ToVector<float>();
  }

  bool with_plugin;
  std::atomic<int> background_errors = 0;
  int owners = 0;
  Releases releases;
};

// Returns whether the run made that many calls.
bool FailOneCall(bool with_plugin, const std::string& entry_point, uint64_t nth, CUresult error) {
  CAPTURE(with_plugin, entry_point, nth, error);
  const bool out_of_memory = error == CUDA_ERROR_OUT_OF_MEMORY;
  const SimulatorTest checks_reports_and_leaks;
  gw_sim_set_delays(0, 0);
  REQUIRE(gw_sim_fail_call(entry_point.c_str(), nth, error));
  SweptRun run = {with_plugin};
  const absl::StatusOr<Floats> result = run();
  const bool hit = gw_sim_failed_call() != nullptr;

  CHECK(run.releases.count() == run.owners);
  if (!result.ok()) {
    CHECK(hit);
    Fails(result, {out_of_memory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN"});
    CHECK(absl::IsResourceExhausted(result.status()) == out_of_memory);
    return hit;
  }
  CHECK(*result == Floats{0, 4, 8, 4, 8, 12, 8, 12, 16});
  // Running out of memory gets a second try, which is no error.
  if (!with_plugin || !PluginCleansUpWith(entry_point))
    CHECK(run.background_errors == int{hit && !out_of_memory});
  return hit;
}

TEST_CASE("a failure of any one driver call is an error, with no leak, second release or hang") {
  const bool with_plugin = GENERATE(false, true);
  const std::vector<std::string> entry_points = absl::StrSplit(kEntryPoints, ' ');
  {
    const SimulatorTest test;
    Ok(SweptRun{with_plugin}());
    uint64_t listed = 0;
    for (const std::string& name : entry_points) listed += gw_sim_call_count(name.c_str());
    REQUIRE(listed == gw_sim_call_count(nullptr));
  }
  // By entry point, because polling makes the total differ from run to run.
  uint64_t failures = 0;
  for (const std::string& name : entry_points) {
    // Most calls only change the thread's context or mode.
    const unsigned step =
        name.ends_with("Current") || name.ends_with("Mode") ? kThinning * kThinning : 1;
    for (const CUresult error : {CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY}) {
      if (error == CUDA_ERROR_OUT_OF_MEMORY && !TakesMemory(name)) continue;
      for (uint64_t nth = 1; FailOneCall(with_plugin, name, nth, error); nth += step) ++failures;
    }
  }
  CHECK(failures > 100);
}

}  // namespace
}  // namespace gangway::test
