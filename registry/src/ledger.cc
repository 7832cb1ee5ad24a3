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

// Two front ends may know one signature by two hashes.
void ReadSignatures(OpCounters& counters, bool reset, Report::Op& op) {
  constexpr size_t kMostShown = 32;
  std::map<std::string, Report::Signature> by_text;
  std::array<double, 2> timed_calls{};
  std::array<double, 2> timed_ns{};
  counters.signatures.ForEach(reset, [&](const std::string& text, const SignatureCounts& counts) {
    if (counts.total() == 0) return;
    Report::Signature& signature = by_text.try_emplace(text, Report::Signature{text}).first->second;
    signature.count += counts.total();
    signature.fallback_count += counts.calls[1];
    for (size_t i = 0; i < timed_ns.size(); ++i) {
      if (counts.least_ns[i] == 0) continue;
      timed_calls[i] += static_cast<double>(counts.calls[i]);
      timed_ns[i] += static_cast<double>(counts.calls[i] * counts.least_ns[i]);
    }
  });
  for (auto& [text, signature] : by_text) op.signatures.push_back(std::move(signature));
  std::ranges::stable_sort(op.signatures, std::greater(), &Report::Signature::count);
  op.signatures.resize(std::min(op.signatures.size(), kMostShown));

  // Calls whose signatures were not kept are taken to be like the rest.
  const auto steady = [&](size_t i, uint64_t calls, uint64_t measured) {
    if (timed_calls[i] == 0) return measured;
    return static_cast<uint64_t>(timed_ns[i] / timed_calls[i] * static_cast<double>(calls));
  };
  op.steady_native_ns = steady(0, op.calls - op.fallback_calls, op.native_ns);
  op.steady_fallback_ns = steady(1, op.fallback_calls, op.fallback_ns);
}

void ReadDeclines(OpCounters& counters, bool reset, Report::Op& op) {
  counters.declines.ForEach(reset, [&](const std::string& reason, const DeclineCounts& counts) {
    op.declines.push_back({reason, counts.total()});
  });
  std::ranges::sort(op.declines, {}, &Report::Decline::reason);
  std::ranges::stable_sort(op.declines, std::greater(), &Report::Decline::count);
}

void ShareOutTime(std::vector<Report::Op>& ops) {
  const auto time = [](const Report::Op& op) {
    return static_cast<double>(op.steady_native_ns + op.steady_fallback_ns);
  };
  double total = 0;
  for (const Report::Op& op : ops) total += time(op);
  for (Report::Op& op : ops) op.time_share = total != 0 ? time(op) / total : 0;
  std::ranges::stable_sort(ops, std::greater(), [](const Report::Op& op) {
    return std::pair(op.steady_fallback_ns, op.steady_native_ns);
  });
}

}  // namespace

[[gnu::noinline]] void OpCounters::RecordDecline(std::string_view reason) {
  constexpr size_t kLongestReason = 400;
  declined_calls.Add();
  const auto describe = [&] {
    return std::string(reason.empty() ? "no reason given" : reason.substr(0, kLongestReason));
  };
  if (DeclineCounts* counts = declines.Find(std::hash<std::string_view>()(reason), describe))
    counts->calls.fetch_add(1, std::memory_order_relaxed);
}

void AddMismatch(std::vector<Report::Mismatch>& mismatches, Report::Mismatch added) {
  constexpr int kMostForAnOp = 16;
  const auto same = std::ranges::find_if(mismatches, [&](const Report::Mismatch& each) {
    return each.op == added.op && each.signature == added.signature && each.kind == added.kind;
  });
  if (same != mismatches.end()) {
    added.count = ++same->count;
    if (added.error > same->error) *same = std::move(added);
  } else if (std::ranges::count(mismatches, added.op, &Report::Mismatch::op) < kMostForAnOp) {
    mismatches.push_back(std::move(added));
  }
}

void Ledger::RecordMismatch(Report::Mismatch mismatch) {
  const std::lock_guard lock(mutex_);
  ops_[mismatch.op].mismatched_calls.Add();
  AddMismatch(mismatches_, std::move(mismatch));
}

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
        .verified_calls = counters.verified_calls.Read(reset),
        .mismatched_calls = counters.mismatched_calls.Read(reset),
    };
    ReadSignatures(counters, reset, op);
    ReadDeclines(counters, reset, op);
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
  report.mismatches = reset ? std::exchange(mismatches_, {}) : mismatches_;
  ShareOutTime(report.ops);
  std::ranges::stable_sort(report.copies, std::greater(), &Report::Copy::bytes);
  return report;
}

}  // namespace gangway::internal
