#include "properties.h"

#include <array>
#include <chrono>
#include <latch>
#include <thread>

namespace gangway::testing {

absl::StatusOr<bool> CheckSharing(const ConversionRig& rig, const Trial& trial) {
  if (!trial.telling) return false;
  GW_ASSIGN_OR_RETURN(const auto subject, rig.Make(trial.sample));
  GW_ASSIGN_OR_RETURN(const auto allocator, rig.Watch(trial.to));
  GW_ASSIGN_OR_RETURN(const AnyTensor first, rig.Call(*subject.source, trial.to, allocator));
  GW_ASSIGN_OR_RETURN(const AnyTensor second, rig.Call(*subject.source, trial.to, allocator));
  const void* address = rig.AddressOf(first);
  const bool same_address = address != nullptr && address == rig.AddressOf(second);

  bool shared = same_address;
  if (trial.intact && subject.specimen.on_host()) {
    GW_ASSIGN_OR_RETURN(const Specimen other, rig.MakeOther(trial.sample));
    GW_RETURN_IF_ERROR(rig.runtime.Synchronize());
    subject.specimen.Overwrite(other);
    shared = !rig.Compare(first, subject.specimen).ok();
  } else if (trial.intact && address != nullptr) {
    shared = subject.specimen.Contains(address);
  } else if (address == nullptr || (same_address && rig.shares())) {
    return false;  // two results in one place could be a copy that the source keeps
  }
  if (shared != rig.shares()) {
    return InvalidArgument(shared ? "it is registered as a copy, but shares its source's memory"
                                  : "it is registered as kShare, but its result is a copy");
  }
  if (same_address && !shared) return InvalidArgument("two of its results have the same memory");
  if (!shared || trial.sample.arrangement != Arrangement::kReadOnly) return true;
  const absl::StatusOr<DenseTensor> view = rig.ViewOf(first);
  if (view.ok() && !view->read_only()) return InvalidArgument("its result is writable");
  return view.ok();
}

absl::StatusOr<bool> CheckLifetimes(const ConversionRig& rig, const Trial& trial) {
  constexpr std::string_view kDangles =
      "its result does not keep its memory alive. With the source gone";
  GW_ASSIGN_OR_RETURN(auto subject, rig.Make(trial.sample));
  GW_ASSIGN_OR_RETURN(const auto allocator, rig.Watch(trial.to));
  {
    GW_ASSIGN_OR_RETURN(const AnyTensor result, rig.Call(*subject.source, trial.to, allocator));
    subject.source.reset();
    GW_RETURN_IF_ERROR(rig.runtime.Synchronize());
    GW_RETURN_IF_ERROR(Annotate(rig.Compare(result, subject.specimen), kDangles));
    // A device's memory is not spoilt when it is given back, so the values there prove nothing.
    if (rig.shares() && trial.intact && trial.telling && !subject.specimen.on_host() &&
        subject.specimen.given_back()) {
      const void* address = rig.AddressOf(result);
      if (address == nullptr || subject.specimen.Contains(address)) {
        return InvalidArgument(kDangles, ", that memory was given back");
      }
    }
  }
  GW_RETURN_IF_ERROR(rig.ExpectNoLeak(subject, *allocator));
  return trial.intact && trial.telling;
}

absl::StatusOr<bool> CheckFailures(const ConversionRig& rig, const Trial& trial) {
  for (int nth = 0;; ++nth) {
    GW_ASSIGN_OR_RETURN(auto subject, rig.Make(trial.sample));
    GW_ASSIGN_OR_RETURN(const auto allocator, rig.Watch(trial.to, nth));
    absl::Status status;
    if (const auto result = rig.Call(*subject.source, trial.to, allocator); result.ok()) {
      status = rig.Compare(*result, subject.specimen);
    }
    if (allocator->calls() <= nth) return nth != 0 && trial.telling;
    if (status.ok()) status = rig.ExpectNoLeak(subject, *allocator);
    GW_RETURN_IF_ERROR(Annotate(status, "when allocation ", nth + 1, " fails"));
  }
}

// A thread can finish many calls before the next one starts, so they go on until enough calls have
// overlapped. The results are read afterwards, so that make_source and read_result stay on one
// thread.
absl::StatusOr<bool> CheckThreads(const ConversionRig& rig, const Trial& trial) {
  constexpr size_t kThreads = 4;
  constexpr size_t kOverlaps = 64;
  constexpr std::chrono::seconds kPatience(2);
  // Any stronger order would hide the function's races from a sanitizer.
  constexpr auto kRelaxed = std::memory_order_relaxed;
  if (!trial.telling) return false;
  GW_ASSIGN_OR_RETURN(const auto allocator, rig.Watch(trial.to));
  std::vector<ConversionRig::Subject> subjects;
  for (Sample sample = trial.sample; subjects.size() < kThreads; ++sample.seed) {
    GW_ASSIGN_OR_RETURN(auto subject, rig.Make(sample));
    subjects.push_back(std::move(subject));
  }

  // For each thread: its first round of the sources, its calls that overlapped, and an error.
  std::array<std::vector<std::pair<const Specimen*, absl::StatusOr<AnyTensor>>>, kThreads> kept;
  for (auto& results : kept) results.reserve(kThreads + kOverlaps + 1);
  std::atomic<size_t> begun = 0;
  std::atomic<size_t> overlaps = 0;
  std::atomic<bool> stop = false;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const auto call_until_stopped = [&](size_t thread) {
    for (size_t call = 0; call < kThreads || !stop.load(kRelaxed); ++call) {
      const ConversionRig::Subject& subject = subjects[(thread + call) % kThreads];
      const size_t number = begun.fetch_add(1, kRelaxed) + 1;
      absl::StatusOr<AnyTensor> result = rig.Call(*subject.source, trial.to, allocator);
      const bool overlapped = begun.load(kRelaxed) != number;
      if ((overlapped && overlaps.fetch_add(1, kRelaxed) + 1 >= kOverlaps) || !result.ok() ||
          std::chrono::steady_clock::now() > deadline) {
        stop.store(true, kRelaxed);
      }
      if (call < kThreads || overlapped || !result.ok()) {
        kept[thread].emplace_back(&subject.specimen, std::move(result));
      }
    }
  };
  {
    std::latch start(1);
    std::array<std::jthread, kThreads> threads;
    const std::shared_ptr<void> go(nullptr, [&](void*) { start.count_down(); });
    for (size_t i = 0; i < kThreads; ++i) {
      threads[i] = std::jthread([&, i] {
        start.wait();
        call_until_stopped(i);
      });
    }
  }
  for (const auto& results : kept) {
    for (const auto& [specimen, result] : results) {
      GW_RETURN_IF_ERROR(result.status());
      GW_RETURN_IF_ERROR(rig.Compare(*result, *specimen));
    }
  }
  return overlaps != 0;
}

}  // namespace gangway::testing
