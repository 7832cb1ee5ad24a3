#include "gangway/report.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "gangway/internal/text.h"
#include "host_runtime/internal/base/utf8.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "registry/internal/ledger.h"

namespace gangway {
namespace {

using Row = std::vector<std::string>;

std::string Bytes(uint64_t bytes) {
  if (bytes < 1024) return internal::Cat(bytes, " B");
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
  if (op.declined_calls != 0) parts.push_back(internal::Cat(op.declined_calls, " declined"));
  if (op.host_placed_calls != 0)
    parts.push_back(internal::Cat(op.host_placed_calls, " moved to host"));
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

using internal::Utf8;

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

}  // namespace

std::string_view Name(CopyReason reason) {
  constexpr std::string_view kNames[] = {
      "misaligned",       "strided",    "negative-strides", "read-only",
      "memory-kind",      "lazy",       "other-device",     "host-resident",
      "no-device-kernel", "strings",    "format",           "requested",
      "still-held",       "write-back", "assign",           "writable",
      "copy-on-write",    "cast",       "packed",
  };
  static_assert(std::size(kNames) == internal::kNumCopyReasons);
  return kNames[static_cast<size_t>(reason)];
}

std::string Report::ToTable() const {
  std::string text = internal::Cat(
      "ops: ", native_ops, " native, ", fallback_ops, " fallback; shared: ", Bytes(bytes_shared),
      "; copied: ", Bytes(bytes_copied), "; host syncs: ", host_syncs, "\n");
  std::vector<Row> rows = {
      {"op (port from the top)", "calls", "fallback", "time", "copied", "why"}};
  for (const Op& op : ops) {
    rows.push_back({op.name, internal::Cat(op.calls), internal::Cat(op.fallback_calls),
                    Duration(op.native_ns + op.fallback_ns), Bytes(op.bytes_copied),
                    WhyFallback(op)});
  }
  AppendTable(text, "lrrrrl", rows);

  rows = {{"conversion", "calls", "time", "shared", "copied", "syncs"}};
  for (const Conversion& each : conversions) {
    rows.push_back({each.name, internal::Cat(each.calls), Duration(each.ns),
                    Bytes(each.bytes_shared), Bytes(each.bytes_copied),
                    internal::Cat(each.host_syncs)});
  }
  AppendTable(text, "lrrrrr", rows);

  rows = {{"copy from", "to", "reason", "count", "bytes"}};
  for (const Copy& copy : copies) {
    rows.push_back({copy.from, copy.to, std::string(Name(copy.reason)), internal::Cat(copy.count),
                    Bytes(copy.bytes)});
  }
  AppendTable(text, "lllrr", rows);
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
    WriteList(json, "ops", ops, [&](const Op& op) {
      json.attribute("name", Utf8(op.name));
      json.attribute("calls", op.calls);
      json.attribute("fallback_calls", op.fallback_calls);
      json.attribute("declined_calls", op.declined_calls);
      json.attribute("host_placed_calls", op.host_placed_calls);
      json.attribute("native_ns", op.native_ns);
      json.attribute("fallback_ns", op.fallback_ns);
      WriteTraffic(json, op);
    });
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
  });
  return text;
}

}  // namespace gangway
