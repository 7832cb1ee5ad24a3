// The sweeps that need no framework.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/faults/sweep.h"
#include "tests/support/gpu.h"

namespace gangway::test {
namespace {

using Sites = std::set<std::string>;

const std::vector<Failure> kAllFailures = {Failure::kError, Failure::kOutOfMemory,
                                           Failure::kException};

// The reference plugin, or one that is like it but for its stream and for being immutable.
Sweep SweepOf(Variant variant, Device device, std::vector<std::string_view> sites,
              std::vector<Failure> failures) {
  Dialect ops = {.plugin = "variant",
                 .add = "var.Add",
                 .add_in_place = "var.AddInPlace",
                 .transpose = "var.Transpose",
                 .split = "var.Split",
                 .sum = "var.Sum",
                 .strings = "var.Identity"};
  if (variant == Variant::kHiddenAndImmutable) ops.transpose = {};
  return {ops, variant, device, std::move(sites), std::move(failures)};
}

TEST_CASE("a failure of any one allocator call is an error or harmless, and leaks nothing") {
  const Device device = GENERATE(Device::Cpu(), kGpu0);
  const Variant variant = GENERATE(Variant::kUnchanged, Variant::kHiddenAndImmutable);
  CHECK(SweepOf(variant, device, {"allocator.Allocate"}, kAllFailures).Run() ==
        Sites{"allocator.Allocate"});
}

TEST_CASE("a failure of any one plugin call is an error or harmless, and leaks nothing") {
  using enum Variant;
  const auto [variant, device] =
      GENERATE(std::pair(kUnchanged, Device::Cpu()), std::pair(kHiddenAndImmutable, Device::Cpu()),
               std::pair(kUnchanged, kGpu0), std::pair(kHiddenStream, kGpu0),
               std::pair(kHiddenAndImmutable, kGpu0));
  Sites expected = {"plugin.create",  "plugin.effects",      "plugin.execute",
                    "plugin.find_op", "plugin.inspect",      "plugin.make_strings",
                    "plugin.view",    "plugin.read_strings", "plugin.wrap"};
  if (device.is_gpu()) expected.insert({"plugin.place", "plugin.fence"});
  if (device.is_gpu() && variant == kUnchanged) expected.insert("plugin.follow");
  CHECK(SweepOf(variant, device, {"plugin."}, kAllFailures).Run() == expected);
}

TEST_CASE("an exception from any one call of the embedder's code is a status or is reported") {
  const Sites expected = {"allocator.Deallocate", "allocator.foreign", "allocator.stream_ordered",
                          "async.OnReady",        "async.Then",        "conversion.async",
                          "conversion.sync",      "dlpack.deleter",    "kernel.run",
                          "queue.Submit",         "tensor.device",     "tensor.dtype",
                          "tensor.shape",         "tensor.size_bytes"};
  const Device device = GENERATE(Device::Cpu(), kGpu0);
  CHECK(SweepOf(Variant::kUnchanged, device, {expected.begin(), expected.end()},
                {Failure::kException})
            .Run() == expected);
}

TEST_CASE("an exception from any one call of the embedder's stream is a status or is reported") {
  const Sites failed =
      SweepOf(Variant::kUnchanged, kGpu0, {"stream.", "event."}, {Failure::kException}).Run();
  for (const char* site :
       {"event.Query", "event.native", "stream.RecordEvent", "stream.RunInContext",
        "stream.Synchronize", "stream.WaitForEvent", "stream.WhenDone", "stream.native"}) {
    CAPTURE(site);
    CHECK(failed.contains(site));
  }
}

TEST_CASE("an exception from the handler of background errors is printed, with the error") {
  CapturedStderr printed;
  const auto handler = [](const absl::Status& /*error*/) { throw std::runtime_error(kInjected); };
  const Ref<Gpu> gpu = Ok(Gpu::Open({.driver = "simulated", .on_background_error = handler}));
  {
    const Ref<Buffer> pinned = Ok(Buffer::Allocate(4, Ok(gpu->PinnedAllocator())));
    REQUIRE(gw_sim_fail_call("cuMemFreeHost", 1, CUDA_ERROR_UNKNOWN));
  }
  gpu->Reclaim();
  Fails(absl::UnknownError(printed.Take()), {kInjected, "cuMemFreeHost"});
}

}  // namespace
}  // namespace gangway::test
