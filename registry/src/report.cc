#include "gangway/report.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "host_runtime/internal/base/text.h"
#include "host_runtime/internal/base/utf8.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "registry/internal/ledger.h"

namespace gangway {
namespace {

using internal::Cat;
using internal::Utf8;
using Row = std::vector<std::string>;

std::string Bytes(uint64_t bytes) {
  if (bytes < 1024) return Cat(bytes, " B");
  auto scaled = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; scaled >= 1024; scaled /= 1024) ++unit;
  return absl::StrFormat("%.1f %ciB", scaled, *unit);
}

std::string Duration(uint64_t ns) {
  const auto time = static_cast<double>(ns);
  if (time < 1e6) return absl::StrFormat("%.1f us", time / 1e3);
  return time < 1e9 ? absl::StrFormat("%.1f ms", time / 1e6)
                    : absl::StrFormat("%.2f s", time / 1e9);
}

std::string WhyFallback(const Report::Op& op) {
  Row parts;
  if (op.fallback_calls > op.declined_calls) parts.emplace_back("no native kernel");
  if (op.declined_calls != 0) parts.push_back(Cat(op.declined_calls, " declined"));
  if (op.host_placed_calls != 0) parts.push_back(Cat(op.host_placed_calls, " moved to host"));
  return internal::Join(parts, ", ");
}

// `alignment` has an 'l' or an 'r' for each column. A table with only its heading is left out.
void AppendTable(std::string& text, std::string_view alignment, const std::vector<Row>& rows) {
  if (rows.size() == 1) return;
  std::vector<int> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max<int>(widths[i], row[i].size());  // NOLINT
  }
  text += '\n';
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "%*s  ", alignment[i] == 'l' ? -widths[i] : widths[i], row[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
}

// For the ops that are most worth porting: what a kernel has to take, and why one has not.
void AppendSignatures(std::string& text, const std::vector<Report::Op>& ops) {
  constexpr size_t kMostOps = 10;
  constexpr size_t kMostSignatures = 3;
  std::vector<Row> rows = {{"what falls back", "calls", "arguments"}};
  for (size_t i = 0; i < std::min(ops.size(), kMostOps); ++i) {
    std::vector<Report::Signature> signatures = ops[i].signatures;
    std::ranges::stable_sort(signatures, std::greater(), &Report::Signature::fallback_count);
    signatures.resize(std::min(signatures.size(), kMostSignatures));
    for (const Report::Signature& each : signatures) {
      if (each.fallback_count != 0)
        rows.push_back({"  " + ops[i].name, Cat(each.fallback_count), each.signature});
    }
  }
  AppendTable(text, "lrl", rows);

  rows = {{"what was declined", "calls", "reason"}};
  for (const Report::Op& op : ops) {
    for (const Report::Decline& each : op.declines)
      rows.push_back({"  " + op.name, Cat(each.count), each.reason});
  }
  AppendTable(text, "lrl", rows);
}

// JSON has no number for these.
llvm::json::Value Number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : (value > 0 ? "inf" : "-inf");
}

template <typename Item, typename Write>
void WriteList(llvm::json::OStream& json, const char* key, const std::vector<Item>& items,
               Write write) {
  json.attributeArray(key, [&] {
    for (const Item& item : items) json.object([&] { write(item); });
  });
}

template <typename Counted>
void WriteTraffic(llvm::json::OStream& json, const Counted& counted) {
  json.attribute("bytes_shared", counted.bytes_shared);
  json.attribute("bytes_copied", counted.bytes_copied);
  json.attribute("host_syncs", counted.host_syncs);
}

void WriteOp(llvm::json::OStream& json, const Report::Op& op) {
  json.attribute("name", Utf8(op.name));
  json.attribute("calls", op.calls);
  json.attribute("fallback_calls", op.fallback_calls);
  json.attribute("declined_calls", op.declined_calls);
  json.attribute("host_placed_calls", op.host_placed_calls);
  json.attribute("native_ns", op.native_ns);
  json.attribute("fallback_ns", op.fallback_ns);
  WriteTraffic(json, op);
  json.attribute("steady_native_ns", op.steady_native_ns);
  json.attribute("steady_fallback_ns", op.steady_fallback_ns);
  json.attribute("time_share", op.time_share);
  json.attribute("verified_calls", op.verified_calls);
  json.attribute("mismatched_calls", op.mismatched_calls);
  WriteList(json, "signatures", op.signatures, [&](const Report::Signature& each) {
    json.attribute("signature", Utf8(each.signature));
    json.attribute("count", each.count);
    json.attribute("fallback_count", each.fallback_count);
  });
  WriteList(json, "declines", op.declines, [&](const Report::Decline& each) {
    json.attribute("reason", Utf8(each.reason));
    json.attribute("count", each.count);
  });
}

void WriteMismatch(llvm::json::OStream& json, const Report::Mismatch& mismatch) {
  json.attribute("op", Utf8(mismatch.op));
  json.attribute("signature", Utf8(mismatch.signature));
  json.attribute("kind", mismatch.kind);
  json.attribute("message", Utf8(mismatch.message));
  json.attribute("element", llvm::json::Array(mismatch.element));
  json.attribute("expected", Number(mismatch.expected));
  json.attribute("actual", Number(mismatch.actual));
  json.attribute("error", mismatch.error);
  json.attribute("count", mismatch.count);
}

}  // namespace

std::string Report::Mismatch::ToString() const {
  return Cat(op, "(", signature, "): ", message,
             count > 1 ? Cat(" (the worst of ", count, " calls)") : "");
}

std::string_view Name(CopyReason reason) {
  constexpr std::string_view kNames[] = {
      "misaligned",   "strided",       "negative-strides",
      "read-only",    "memory-kind",   "lazy",
      "other-device", "host-resident", "no-device-kernel",
      "strings",      "format",        "requested",
      "still-held",   "write-back",    "assign",
      "writable",     "copy-on-write", "cast",
      "packed",       "declined",      "into",
  };
  static_assert(std::size(kNames) == internal::kNumCopyReasons);
  return kNames[static_cast<size_t>(reason)];
}

std::string Report::ToTable() const {
  std::string text = Cat("ops: ", native_ops, " native, ", fallback_ops,
                         " fallback; shared: ", Bytes(bytes_shared),
                         "; copied: ", Bytes(bytes_copied), "; host syncs: ", host_syncs, "\n");
  std::vector<Row> rows = {
      {"op (port from the top)", "calls", "fallback", "time", "share", "copied", "why"}};
  for (const Op& op : ops) {
    rows.push_back(
        {op.name, Cat(op.calls), Cat(op.fallback_calls), Duration(op.native_ns + op.fallback_ns),
         absl::StrFormat("%.1f%%", 100 * op.time_share), Bytes(op.bytes_copied), WhyFallback(op)});
  }
  AppendTable(text, "lrrrrrl", rows);
  AppendSignatures(text, ops);

  rows = {{"conversion", "calls", "time", "shared", "copied", "syncs"}};
  for (const Conversion& each : conversions) {
    rows.push_back({each.name, Cat(each.calls), Duration(each.ns), Bytes(each.bytes_shared),
                    Bytes(each.bytes_copied), Cat(each.host_syncs)});
  }
  AppendTable(text, "lrrrrr", rows);

  rows = {{"copy from", "to", "reason", "count", "bytes"}};
  for (const Copy& copy : copies) {
    rows.push_back(
        {copy.from, copy.to, std::string(Name(copy.reason)), Cat(copy.count), Bytes(copy.bytes)});
  }
  AppendTable(text, "lllrr", rows);

  uint64_t verified = 0;
  uint64_t mismatched = 0;
  for (const Op& op : ops) {
    verified += op.verified_calls;
    mismatched += op.mismatched_calls;
  }
  if (verified == 0) return text;
  text += Cat("\nverified ", verified, " of ", native_ops, " native calls: ", mismatched,
              " mismatched\n");
  for (const Mismatch& mismatch : mismatches) text += Cat("  ", mismatch.ToString(), "\n");
  return text;
}

std::string Report::ToJson() const {
  std::string text;
  llvm::raw_string_ostream stream(text);
  llvm::json::OStream json(stream);
  json.object([&] {
    json.attribute("native_ops", native_ops);
    json.attribute("fallback_ops", fallback_ops);
    WriteTraffic(json, *this);
    WriteList(json, "ops", ops, [&](const Op& op) { WriteOp(json, op); });
    WriteList(json, "conversions", conversions, [&](const Conversion& conversion) {
      json.attribute("name", Utf8(conversion.name));
      json.attribute("from", Utf8(conversion.from));
      json.attribute("to", Utf8(conversion.to));
      json.attribute("calls", conversion.calls);
      json.attribute("ns", conversion.ns);
      WriteTraffic(json, conversion);
    });
    WriteList(json, "copies", copies, [&](const Copy& copy) {
      json.attribute("from", Utf8(copy.from));
      json.attribute("to", Utf8(copy.to));
      json.attribute("reason", llvm::StringRef(Name(copy.reason)));
      json.attribute("count", copy.count);
      json.attribute("bytes", copy.bytes);
    });
    WriteList(json, "mismatches", mismatches,
              [&](const Mismatch& mismatch) { WriteMismatch(json, mismatch); });
  });
  return text;
}

}  // namespace gangway
