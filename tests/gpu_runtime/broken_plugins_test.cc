// The checker at work: each program is flagged with a broken plugin, and not with a correct one.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "absl/strings/match.h"
#include "tests/gpu_runtime/variant_runtime.h"

namespace gangway::test {
namespace {

// In each program, `x` is ready. A program holds a stream while it makes its mistake, so that the
// host cannot happen to see that stream finish, which would order the work.
using Program = TensorHandle (*)(const VariantRuntime& with, TensorHandle& x);

TensorHandle ReadPendingInput(const VariantRuntime& with, TensorHandle& x) {
  const Hold hold(*with.runtime, kGpu0);
  return Now(*with.runtime, "var.Affine", {Now(*with.runtime, "tf.AddV2", {x, x})});
}

TensorHandle ReadPendingResult(const VariantRuntime& with, TensorHandle& x) {
  Hold hold(with.streams[0]);
  const TensorHandle sum = Now(*with.runtime, "var.Add", {x, x});
  TensorHandle result;
  BlocksOn(hold, [&] { result = Now(*with.runtime, "tf.Relu", {sum}); });
  return result;
}

TensorHandle DropLentInput(const VariantRuntime& with, TensorHandle& x) {
  Hold hold(with.streams[0]);
  TensorHandle sum = Now(*with.runtime, "var.Add", {x, x});
  const uint64_t waits = DriverWaits();
  x = {};
  // A correct plugin blocks in its fence, before the free.
  while (gw_sim_call_count("cuMemFreeAsync") == 0 && DriverWaits() == waits) {
    std::this_thread::yield();
  }
  return sum;
}

TensorHandle DropResultInUse(const VariantRuntime& with, TensorHandle& x) {
  const Hold hold(*with.runtime, kGpu0);
  return Now(*with.runtime, "tf.Relu", {Now(*with.runtime, "var.Add", {x, x})});
}

struct Mistake {
  Variant broken;
  Variant correct;
  Program program;
  gw_sim_report_kind kind;
  std::vector<std::string> mentions;
};

TEST_CASE("a broken plugin is caught on every run, and its correct twin on none") {
  using enum Variant;
  const Mistake mistakes[] = {
      {kNoWaitForInputs,
       kUnchanged,
       ReadPendingInput,
       GW_SIM_RACE,
       {"gw_add_f32", "ref_elementwise", "on stream", "12-byte"}},
      {kNoWaitForResults,
       kUnchanged,
       ReadPendingResult,
       GW_SIM_RACE,
       {"ref_elementwise", "gw_relu_f32"}},
      {kNoWaitInView,
       kHiddenAndImmutable,
       ReadPendingResult,
       GW_SIM_RACE,
       {"ref_elementwise", "gw_relu_f32"}},
      {kNoFence,
       kHiddenAndImmutable,
       DropLentInput,
       GW_SIM_EARLY_FREE,
       {"cuMemFreeAsync", "ref_elementwise"}},
      {kEarlyFree,
       kUnchanged,
       DropResultInUse,
       GW_SIM_EARLY_FREE,
       {"cuMemFreeAsync", "gw_relu_f32"}},
      {kSwappedDevices,
       kHiddenAndImmutable,
       ReadPendingResult,
       GW_SIM_WRONG_DEVICE,
       {"ref_elementwise", "runs on device 1", "device 0 buffer"}},
  };
  const Mistake& mistake = mistakes[GENERATE(range(0, 6))];
  const bool broken = GENERATE(true, false);
  const uint64_t seed = GENERATE(range(0U, 10U, kThinning));
  CAPTURE(mistake.broken, broken, seed);

  SimulatorTest test;
  gw_sim_set_delays(seed, 200);
  {
    const VariantRuntime with(test, broken ? mistake.broken : mistake.correct);
    TensorHandle x = Upload(*with.runtime, Iota({3}));
    Ok(with.runtime->Synchronize());
    const TensorHandle result = mistake.program(with, x);
    if (!broken) {
      CHECK(Read(*with.runtime, result) == Floats{0, 2, 4});
      return;
    }
    const std::vector<gw_sim_report> reports = GpuTest::TakeReports();
    const auto found = std::ranges::find(reports, mistake.kind, &gw_sim_report::kind);
    REQUIRE(found != reports.end());
    INFO(found->message);
    for (const std::string& part : mistake.mentions) CHECK(absl::StrContains(found->message, part));
  }
  // A broken plugin goes on being broken while it shuts down.
  test.gpu->Reclaim();
  test.gpu = nullptr;
  GpuTest::TakeReports();
  test.TakeBackgroundErrors();
}

TEST_CASE_METHOD(SimulatorTest, "a result that a plugin labels with the wrong device is refused") {
  const VariantRuntime with(*this, Variant::kMislabelledResult);
  const TensorHandle x = Upload(*with.runtime, Iota({3}));
  Fails(with.runtime->Get<DenseGpuTensor>(with.runtime->Execute("var.Add", {x, x})[0]),
        {"variant", "says gpu:1", "on gpu:0"});
}

}  // namespace
}  // namespace gangway::test
