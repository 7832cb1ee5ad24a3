// `./dev soak`: a mixed load from several threads, with every result checked. It uses only public
// headers, and the simulator for its GPUs.
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gangway/simulator.h"
#include "worker.h"

// See tests/support/checks.cc.
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*::Status*::Unref\n"; }

namespace soak {
namespace {

constexpr int kThreads = 4;
constexpr double kMiB = 1 << 20;
// Caches and pools are still filling after the warm-up. What grows by more than this is a leak.
constexpr double kHeapAllowanceMiB = 16;

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  std::cerr << "error: " << result.status().message() << '\n';
  std::quick_exit(2);
}

class CountingAllocator final : public gangway::Allocator {
 public:
  CountingAllocator(gangway::Ref<Allocator> inner, std::atomic<int64_t>& live)
      : Allocator(inner->info()), inner_(std::move(inner)), live_(live) {}

  absl::StatusOr<void*> Allocate(size_t size, gangway::Stream* stream) override {
    absl::StatusOr<void*> data = inner_->Allocate(size, stream);
    if (data.ok()) ++live_;
    return data;
  }
  void Deallocate(void* data, size_t size, gangway::Stream* stream) override {
    inner_->Deallocate(data, size, stream);
    --live_;
  }
  bool stream_ordered() const override { return inner_->stream_ordered(); }

 private:
  const gangway::Ref<Allocator> inner_;
  std::atomic<int64_t>& live_;
};

class Soak {
 public:
  explicit Soak(std::vector<std::string> plugins) { load_.plugins = std::move(plugins); }

  // Returns whether all was well.
  bool Run(double seconds) {
    gw_sim_set_delays(/*seed=*/1, /*max_microseconds=*/20);
    const auto complain = [this](const absl::Status& error) { Complain(error.message()); };
    auto gpu = OrExit(gangway::Gpu::Open({.driver = "simulated", .on_background_error = complain}));
    gangway::RuntimeOptions options = {.gpu = gpu};
    for (auto allocator :
         {gangway::HostAllocator(), OrExit(gpu->DeviceAllocator(gangway::Device::Gpu(0))),
          OrExit(gpu->DeviceAllocator(gangway::Device::Gpu(1)))}) {
      options.allocators.emplace_back(
          gangway::MakeRef<CountingAllocator>(std::move(allocator), buffers_));
    }
    auto runtime = OrExit(gangway::Runtime::Create(std::move(options)));
    for (const std::string& plugin : load_.plugins) {
      if (const absl::Status loaded = runtime->LoadPlugin(plugin); !loaded.ok())
        OrExit<int>(loaded);
    }
    load_.runtime = runtime.get();

    const double warm = HeapAfterLoad(seconds / 5);
    const double growth = HeapAfterLoad(seconds * 4 / 5) - warm;
    const gangway::Report report = runtime->report();
    runtime = nullptr;
    gpu->Reclaim();
    gpu = nullptr;
    const size_t driver_objects = gw_sim_check_leaks();
    for (gw_sim_report found; gw_sim_take_report(&found);) Complain(found.message);

    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    std::cout << absl::StrFormat(
        "%g s on %d threads, with %s and the simulator\n"
        "ops: %d (%d native, %d fallback), and %d cancelled\n"
        "shared: %.1f MiB; copied: %.1f MiB\n"
        "results checked: %d; wrong, or errors: %d\n"
        "peak memory: %.0f MiB; heap growth after the warm-up: %.2f MiB (%g allowed)\n"
        "leaked: %d buffers, %d foreign tensors, %d driver objects\n",
        seconds, kThreads, absl::StrJoin(load_.plugins, ", "),
        report.native_ops + report.fallback_ops, report.native_ops, report.fallback_ops,
        load_.cancelled.load(), static_cast<double>(report.bytes_shared) / kMiB,
        static_cast<double>(report.bytes_copied) / kMiB, load_.checked.load(), load_.wrong.load(),
        static_cast<double>(usage.ru_maxrss) / 1024, growth, kHeapAllowanceMiB, buffers_.load(),
        load_.foreign_tensors.load(), driver_objects);
    return load_.wrong == 0 && buffers_ == 0 && load_.foreign_tensors == 0 &&
           growth <= kHeapAllowanceMiB;
  }

 private:
  // Returns the MiB of heap that are in use once all is quiet again.
  double HeapAfterLoad(double seconds) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    load_.weights = MakeWeights();
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([this, end, seed = ++last_seed_] {
        Worker worker(load_, seed);
        do worker.RunProgram();
        while (std::chrono::steady_clock::now() < end && load_.wrong == 0);
      });
    }
    threads.clear();
    load_.weights.clear();
    if (const absl::Status status = load_.runtime->Synchronize(); !status.ok())
      Complain(status.message());
    const auto heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd) / kMiB;
  }

  void Complain(std::string_view message) {
    if (++load_.wrong <= 10) std::cerr << absl::StrCat("wrong: ", message, "\n");
  }

  Load load_;
  std::atomic<int64_t> buffers_ = 0;
  uint32_t last_seed_ = 0;
};

}  // namespace
}  // namespace soak

int main(int argc, char** argv) {
  double seconds = 60;
  std::vector<std::string> plugins(argv + std::min(argc, 2), argv + argc);
  if (plugins.empty()) plugins = {"reference", "tensorflow", "torch"};
  if ((argc > 1 && !absl::SimpleAtod(argv[1], &seconds)) || !(seconds > 0 && seconds < 1e9) ||
      std::ranges::count(plugins, "reference") == 0) {
    std::cerr << "usage: gangway_soak [SECONDS [reference [tensorflow] [torch]]]\n";
    return 2;
  }
  const bool passed = soak::Soak(std::move(plugins)).Run(seconds);
  std::cout << (passed ? "passed" : "FAILED") << '\n';
  return passed ? 0 : 1;
}
