// The counters behind a Report. They are always on, take no lock, and grow with the number of
// distinct ops and conversions but not with the number of calls.
#ifndef GANGWAY_REGISTRY_INTERNAL_LEDGER_H_
#define GANGWAY_REGISTRY_INTERNAL_LEDGER_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "gangway/report.h"
#include "host_runtime/internal/base/shards.h"
#include "host_runtime/internal/base/status.h"
#include "tally.h"

namespace gangway::internal {

inline constexpr size_t kNumCopyReasons = static_cast<size_t>(CopyReason::kInto) + 1;

class Counter {
 public:
  void Add(uint64_t amount = 1) { value_.fetch_add(amount, std::memory_order_relaxed); }
  uint64_t Read(bool reset) {
    return reset ? value_.exchange(0, std::memory_order_relaxed)
                 : value_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<uint64_t> value_{0};
};

// A counter that every small op or share adds to. A thread with a shard of its own needs no atomic
// addition, so a reset notes the sum instead of clearing the shards.
class BusyCounter {
 public:
  void Add(uint64_t amount = 1, size_t shard = ThisShard()) {
    std::atomic<uint64_t>& part = shards_[shard].part;
    if (shard < kNumOwnShards) [[likely]] {
      part.store(part.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
    } else {
      part.fetch_add(amount, std::memory_order_relaxed);
    }
  }
  // What this thread, and perhaps some others, have added since the last reset.
  uint64_t own_part(size_t own) const {
    const Shard& shard = shards_[own];
    return shard.part.load(std::memory_order_relaxed) -
           shard.at_reset.load(std::memory_order_relaxed);
  }
  // The caller serialises calls.
  uint64_t Read(bool reset) {
    uint64_t sum = 0;
    for (Shard& shard : shards_) {
      const uint64_t part = shard.part.load(std::memory_order_relaxed);
      sum += part - shard.at_reset.load(std::memory_order_relaxed);
      if (reset) shard.at_reset.store(part, std::memory_order_relaxed);
    }
    return sum;
  }

 private:
  struct alignas(kCacheLine) Shard {
    std::atomic<uint64_t> part{0};
    std::atomic<uint64_t> at_reset{0};
  };

  std::array<Shard, kNumShards> shards_;
};

class Stopwatch {
 public:
  [[gnu::noinline]] uint64_t ElapsedNs() const {
    return std::chrono::nanoseconds(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// The calls with one signature: first those that ran natively, then those that fell back.
struct SignatureCounts {
  uint64_t total() const { return calls[0] + calls[1]; }
  void Clear() {
    for (size_t i = 0; i < calls.size(); ++i) calls[i] = least_ns[i] = 0;
  }
  void NoteTime(bool fell_back, uint64_t ns) {
    std::atomic<uint64_t>& least = least_ns[fell_back ? 1 : 0];
    if (least == 0 || ns < least) least = std::max<uint64_t>(ns, 1);
  }

  std::array<std::atomic<uint64_t>, 2> calls{};
  std::array<std::atomic<uint64_t>, 2> least_ns{};  // 0 until one has been timed
};

struct DeclineCounts {
  uint64_t total() const { return calls; }
  void Clear() { calls = 0; }

  std::atomic<uint64_t> calls{0};
};

struct OpCounters {
  void RecordDecline(std::string_view reason);

  BusyCounter native_calls;
  BusyCounter fallback_calls;
  BusyCounter bytes_shared;
  Counter declined_calls;
  Counter host_placed_calls;
  Counter native_ns;
  Counter fallback_ns;
  Counter bytes_copied;
  Counter host_syncs;
  Counter verified_calls;
  Counter mismatched_calls;
  Tally<SignatureCounts, 64> signatures;
  Tally<DeclineCounts, 16> declines;
};

// In each of these, `op` is the op on whose behalf it happened, or null.
struct ConversionCounters {
  void RecordShare(size_t bytes, OpCounters* op, size_t shard = ThisShard()) {
    calls.Add(1, shard);
    bytes_shared.Add(bytes, shard);
    if (op != nullptr) op->bytes_shared.Add(bytes, shard);
  }
  void RecordCopy(CopyReason reason, size_t bytes, OpCounters* op) {
    calls.Add();
    copies[static_cast<size_t>(reason)].Add();
    bytes_copied[static_cast<size_t>(reason)].Add(bytes);
    if (op != nullptr) op->bytes_copied.Add(bytes);
  }
  void RecordHostSync(OpCounters* op) {
    host_syncs.Add();
    if (op != nullptr) op->host_syncs.Add();
  }

  BusyCounter calls;
  BusyCounter bytes_shared;
  Counter ns;
  Counter host_syncs;
  std::array<Counter, kNumCopyReasons> copies;
  std::array<Counter, kNumCopyReasons> bytes_copied;
};

// How many calls the timing of this one stands for, or 0 if it need not be timed. Reading the clock
// costs as much as a share, so after the first few of something brief only a sample is timed.
inline uint64_t SampleWeight(const BusyCounter& calls, size_t shard = ThisShard()) {
  constexpr uint64_t kAlwaysTimed = 100;
  constexpr uint64_t kSampling = 61;  // a prime, so that it does not keep step with a loop
  const uint64_t number = calls.own_part(shard);
  return number < kAlwaysTimed ? 1 : (number % kSampling == 0 ? kSampling : 0);
}

// Adds the time that it lives to `ns`, `weight` times. With a weight of 0 it reads no clock.
class SampledTimer {
 public:
  SampledTimer(Counter& ns, uint64_t weight) : ns_(ns), weight_(weight) {
    if (weight_ != 0) [[unlikely]] {
      stopwatch_.emplace();
    }
  }
  SampledTimer(const SampledTimer&) = delete;
  SampledTimer& operator=(const SampledTimer&) = delete;
  ~SampledTimer() {
    if (stopwatch_) [[unlikely]] {
      ns_.Add(weight_ * stopwatch_->ElapsedNs());
    }
  }

 private:
  Counter& ns_;
  const uint64_t weight_;
  std::optional<Stopwatch> stopwatch_;
};

// Keeps the worst of each kind for each signature, and a few for each op.
void AddMismatch(std::vector<Report::Mismatch>& mismatches, Report::Mismatch added);

class Ledger {
 public:
  // These find or make a row, which lives as long as the ledger. They lock, so keep the result.
  OpCounters& Op(std::string_view name);
  ConversionCounters& Conversion(std::string_view name, std::string_view from, std::string_view to);

  void RecordMismatch(Report::Mismatch mismatch);

  Report Snapshot(bool reset);

 private:
  std::mutex mutex_;
  std::map<std::string, OpCounters> ops_;
  std::map<std::tuple<std::string, std::string, std::string>, ConversionCounters> conversions_;
  std::vector<Report::Mismatch> mismatches_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_LEDGER_H_
