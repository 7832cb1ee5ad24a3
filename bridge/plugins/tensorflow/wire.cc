#include "wire.h"

#include <cstring>

#include "gangway/sdk/error.h"

namespace gangway::tf {
namespace {

size_t FixedSize(WireType type) { return type == WireType::kFixed32 ? 4 : 8; }

// Each of these takes what it reads off the front of `rest`.
bool TakeVarint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

bool TakeValue(std::string_view& rest, Field& field) {
  if (field.type == WireType::kVarint) return TakeVarint(rest, field.integer);
  const bool is_fixed = field.type == WireType::kFixed32 || field.type == WireType::kFixed64;
  uint64_t size = FixedSize(field.type);
  if (!is_fixed && (field.type != WireType::kBytes || !TakeVarint(rest, size))) return false;
  if (size > rest.size()) return false;
  if (is_fixed) std::memcpy(&field.integer, rest.data(), size);
  field.bytes = rest.substr(0, size);
  rest.remove_prefix(size);
  return true;
}

void AppendVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

[[noreturn]] void Malformed() {
  sdk::Fail(GW_INTERNAL, "TensorFlow returned a definition that does not parse");
}

}  // namespace

std::optional<std::vector<Field>> TryReadFields(std::string_view message) {
  std::vector<Field> fields;
  while (!message.empty()) {
    uint64_t tag = 0;
    if (!TakeVarint(message, tag) || tag >> 3 == 0) return std::nullopt;
    fields.push_back({tag >> 3, static_cast<WireType>(tag & 7)});
    if (!TakeValue(message, fields.back())) return std::nullopt;
  }
  return fields;
}

std::vector<Field> ReadFields(std::string_view message) {
  std::optional<std::vector<Field>> fields = TryReadFields(message);
  if (!fields) Malformed();
  return *std::move(fields);
}

std::vector<Field> Unpack(const Field& field, WireType type) {
  if (field.type == type) return {field};
  std::vector<Field> items;
  for (std::string_view rest = field.bytes; !rest.empty();) {
    items.push_back({field.number, type});
    if (!TakeValue(rest, items.back())) Malformed();
  }
  return items;
}

std::string Encode(const Field& field) {
  std::string out;
  AppendVarint(out, field.number << 3 | static_cast<uint64_t>(field.type));
  if (field.type == WireType::kVarint) {
    AppendVarint(out, field.integer);
  } else if (field.type == WireType::kBytes) {
    AppendVarint(out, field.bytes.size());
    out += field.bytes;
  } else {
    out.append(reinterpret_cast<const char*>(&field.integer), FixedSize(field.type));
  }
  return out;
}

}  // namespace gangway::tf
