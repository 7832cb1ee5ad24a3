#include "tests/faults/sweep.h"

#include <algorithm>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <deque>
#include <latch>

#include "absl/strings/match.h"
#include "tests/faults/embedder.h"
#include "tests/faults/tables.h"
#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

struct Fault {
  std::string_view site;
  int nth;
  Failure failure;
};

// Whether Gangway may get round a failure, with nothing to report. A short path that fails leaves
// the call to the general one, and running out of memory gets a second try. But an op that has
// failed for another reason must not run again.
bool MayPassUnseen(const Fault& fault) {
  if (fault.site == "plugin.execute") return fault.failure == Failure::kOutOfMemory;
  return fault.site.starts_with("plugin.") ||
         (fault.site.starts_with("allocator.") && fault.site != "allocator.Deallocate");
}

// Where Gangway tries again after running out of memory, a call fails in every way. Elsewhere the
// ways take turns.
bool CodeMatters(std::string_view site) {
  return kThinning == 1 && (site == "allocator.Allocate" || site == "plugin.execute");
}

class Sweeper {
 public:
  explicit Sweeper(const Sweep& sweep)
      : sweep_(sweep), table_(TableOf(sweep.ops.plugin)), variant_{sweep.variant} {
    if (sweep.ops.plugin == "variant") {
      variant_.reference = &TableOf("reference");
      plugin_options_.context = &variant_;
    }
    if (!sweep.device.is_gpu()) return;
    gpu_ = simulator_.emplace().gpu;
    stderr_.Take();  // the fixture has named its driver
    gw_sim_set_delays(0, 0);
    for (Ref<Stream>& stream : streams_) stream = Ok(gpu_->CreateStream(sweep.device));
    variant_.streams[0] = streams_[2]->native();
  }

  // Returns the calls that were made, or nothing if the one to fail never came.
  std::optional<Faults::Counts> Try(const Program& program, const std::optional<Fault>& fault) {
    Faults& faults = all_faults_.emplace_back();
    if (fault) faults.Arm(fault->site, fault->nth, fault->failure);
    absl::Status error;
    bool struck = false;
    Faults::Counts calls;
    {
      const std::unique_ptr<Runtime> runtime = Ok(Runtime::Create(Options(faults)));
      AddCallbacks(*runtime, faults);
      const gw_plugin table = FaultyTable(table_, faults);
      const Stage stage = {*runtime, faults, sweep_.ops, sweep_.device, streams_[1]};
      error = LoadTable(*runtime, &table, plugin_options_);
      if (error.ok()) {
        const absl::StatusOr<Floats> result = program.run(stage);
        if (result.ok()) CHECK(*result == program.expected);
        error = result.status();
      } else {
        Ok(LoadTable(*runtime, &table, plugin_options_));
      }
      error.Update(runtime->Synchronize());
      struck = faults.Disarm();
      calls = faults.calls();
      if (!error.ok()) CHECK(Ok(program.run(stage)) == program.expected);
      Ok(runtime->Synchronize());
    }
    LetWorkersFinish();
    if (gpu_) gpu_->Reclaim();
    CHECK_THAT(faults.Imbalance(), Catch::Matchers::Equals(""));

    const std::string background = TakeBackgroundErrors();
    CAPTURE(error, background);
    if (!struck) {
      CHECK((error.ok() && background.empty()));
      return fault ? std::nullopt : std::optional(calls);
    }
    // An op whose work the queue has dropped says only that. The exception is printed.
    const char* cause = fault->site == "queue.Submit" ? "work queue" : kInjected;
    CHECK((error.ok() || absl::StrContains(error.message(), cause)));
    CHECK((!error.ok() || absl::StrContains(background, kInjected) || MayPassUnseen(*fault)));
    return calls;
  }

 private:
  static constexpr int kWorkers = 2;

  // A continuation may destroy its runtime, so it can outlast one, and holds its values meanwhile.
  void LetWorkersFinish() const {
    const auto all_here = std::make_shared<std::latch>(kWorkers + 1);
    for (int i = 0; i < kWorkers; ++i) pool_->Submit([all_here] { all_here->arrive_and_wait(); });
    all_here->arrive_and_wait();
  }

  RuntimeOptions Options(Faults& faults) const {
    RuntimeOptions options = {.gpu = gpu_,
                              .allocators = {MakeRef<FaultyAllocator>(HostAllocator(), faults)},
                              .work_queue = std::make_shared<FaultyQueue>(pool_, faults)};
    if (!gpu_) return options;
    const bool own_stream = std::ranges::count(sweep_.sites, "stream.") != 0;
    options.streams = {own_stream ? Ref<Stream>(MakeRef<FaultyStream>(streams_[0], faults))
                                  : streams_[0]};
    options.allocators.emplace_back(
        MakeRef<FaultyAllocator>(Ok(gpu_->DeviceAllocator(sweep_.device)), faults));
    return options;
  }

  std::string TakeBackgroundErrors() {
    std::string text = stderr_.Take();
    if (!simulator_) return text;
    for (const absl::Status& error : simulator_->TakeBackgroundErrors()) text += error.message();
    for (const gw_sim_report& report : GpuTest::TakeReports()) FAIL_CHECK(report.message);
    return text;
  }

  std::deque<Faults> all_faults_;  // a staging slot keeps the stream that last used it
  std::optional<SimulatorTest> simulator_;
  CapturedStderr stderr_;
  const Sweep& sweep_;
  const gw_plugin& table_;
  VariantOptions variant_;
  PluginOptions plugin_options_;
  const std::shared_ptr<WorkQueue> pool_ = MakeThreadPool(kWorkers);
  Ref<Gpu> gpu_;
  Ref<Stream> streams_[3];  // the runtime's, the program's other one, and the plugin's
};

}  // namespace

std::set<std::string> Sweep::Run() const {
  Sweeper sweeper(*this);
  std::set<std::string> failed;
  size_t turn = 0;
  for (const Program& program : Programs()) {
    if ((ops.*program.needs).empty()) continue;
    CAPTURE(ops.plugin, variant, device.ToString(), program.name);
    const Faults::Counts calls = *sweeper.Try(program, std::nullopt);
    for (const auto& [site, count] : calls) {
      if (std::ranges::none_of(sites,
                               [&](std::string_view prefix) { return site.starts_with(prefix); }))
        continue;
      // Setting up is the same for every program. A poll is repeated for as long as it has to be.
      if (site == "plugin.create" && failed.contains(site)) continue;
      const int last = site == "event.Query" ? std::min(count, 4) : count;
      // Nearly every step on a GPU calls the stream, so a sanitizer takes a sample of those calls.
      const int step = site.starts_with("stream.") ? int{kThinning} : 1;
      for (int nth = 1; nth <= last; nth += step) {
        for (size_t left = CodeMatters(site) ? failures.size() : 1; left > 0; --left) {
          const Failure failure = failures[turn++ % failures.size()];
          CAPTURE(site, nth, failure);
          if (sweeper.Try(program, Fault{site, nth, failure})) failed.insert(site);
        }
      }
    }
  }
  return failed;
}

}  // namespace gangway::test
