#include "registry/internal/ledger.h"

#include <algorithm>
#include <functional>

namespace gangway::internal {
namespace {

void AddCopies(Report& report, const Report::Copy& added) {
  const auto same = std::ranges::find_if(report.copies, [&](const Report::Copy& copy) {
    return copy.from == added.from && copy.to == added.to && copy.reason == added.reason;
  });
  if (same == report.copies.end()) return report.copies.push_back(added);
  same->count += added.count;
  same->bytes += added.bytes;
}

}  // namespace

OpCounters& Ledger::Op(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return ops_[std::string(name)];
}

ConversionCounters& Ledger::Conversion(std::string_view name, std::string_view from,
                                       std::string_view to) {
  const std::lock_guard lock(mutex_);
  return conversions_[{std::string(name), std::string(from), std::string(to)}];
}

Report Ledger::Snapshot(bool reset) {
  Report report;
  const std::lock_guard lock(mutex_);
  for (auto& [name, counters] : ops_) {
    const uint64_t native_calls = counters.native_calls.Read(reset);
    const uint64_t fallback_calls = counters.fallback_calls.Read(reset);
    Report::Op op = {
        .name = name,
        .calls = native_calls + fallback_calls,
        .fallback_calls = fallback_calls,
        .declined_calls = counters.declined_calls.Read(reset),
        .host_placed_calls = counters.host_placed_calls.Read(reset),
        .native_ns = counters.native_ns.Read(reset),
        .fallback_ns = counters.fallback_ns.Read(reset),
        .bytes_shared = counters.bytes_shared.Read(reset),
        .bytes_copied = counters.bytes_copied.Read(reset),
        .host_syncs = counters.host_syncs.Read(reset),
    };
    report.native_ops += native_calls;
    report.fallback_ops += fallback_calls;
    if (op.calls != 0) report.ops.push_back(std::move(op));
  }
  for (auto& [key, counters] : conversions_) {
    const auto& [name, from, to] = key;
    Report::Conversion row = {
        .name = name,
        .from = from,
        .to = to,
        .calls = counters.calls.Read(reset),
        .ns = counters.ns.Read(reset),
        .bytes_shared = counters.bytes_shared.Read(reset),
        .host_syncs = counters.host_syncs.Read(reset),
    };
    for (size_t reason = 0; reason < kNumCopyReasons; ++reason) {
      const uint64_t count = counters.copies[reason].Read(reset);
      const uint64_t bytes = counters.bytes_copied[reason].Read(reset);
      row.bytes_copied += bytes;
      if (count != 0) AddCopies(report, {from, to, static_cast<CopyReason>(reason), count, bytes});
    }
    report.bytes_shared += row.bytes_shared;
    report.bytes_copied += row.bytes_copied;
    report.host_syncs += row.host_syncs;
    if (row.calls != 0 || row.host_syncs != 0) report.conversions.push_back(std::move(row));
  }
  std::ranges::stable_sort(report.ops, std::greater(), &Report::Op::fallback_ns);
  std::ranges::stable_sort(report.copies, std::greater(), &Report::Copy::bytes);
  return report;
}

}  // namespace gangway::internal
