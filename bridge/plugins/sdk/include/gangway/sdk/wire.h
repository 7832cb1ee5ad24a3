// Protobuf's wire format, in which frameworks give and take definitions. A protobuf library would
// have to be the very one that the framework was built with.
#ifndef GANGWAY_SDK_WIRE_H_
#define GANGWAY_SDK_WIRE_H_

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/sdk/error.h"

namespace gangway::sdk::wire {

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

struct Field {
  uint64_t number;
  WireType type;
  uint64_t integer = 0;         // a varint, or the bits of a fixed-size number
  std::string_view bytes = {};  // of a string, a message or a packed list
};

namespace detail {

inline size_t FixedSize(WireType type) { return type == WireType::kFixed32 ? 4 : 8; }

// Each of these takes what it reads off the front of `rest`.
inline bool TakeVarint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

inline bool TakeValue(std::string_view& rest, Field& field) {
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

inline void AppendVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

[[noreturn]] inline void Malformed() {
  Fail(GW_INVALID_ARGUMENT, "a protobuf message does not parse");
}

}  // namespace detail

// The fields of a message, in order. Nothing if it is malformed.
inline std::optional<std::vector<Field>> TryReadFields(std::string_view message) {
  std::vector<Field> fields;
  while (!message.empty()) {
    uint64_t tag = 0;
    if (!detail::TakeVarint(message, tag) || tag >> 3 == 0) return std::nullopt;
    fields.push_back({tag >> 3, static_cast<WireType>(tag & 7)});
    if (!detail::TakeValue(message, fields.back())) return std::nullopt;
  }
  return fields;
}

// The same, but it fails.
inline std::vector<Field> ReadFields(std::string_view message) {
  std::optional<std::vector<Field>> fields = TryReadFields(message);
  if (!fields) detail::Malformed();
  return *std::move(fields);
}

// One field of that type for each number in a packed list, or else `field` itself.
inline std::vector<Field> Unpack(const Field& field, WireType type) {
  if (field.type == type) return {field};
  std::vector<Field> items;
  for (std::string_view rest = field.bytes; !rest.empty();) {
    items.push_back({field.number, type});
    if (!detail::TakeValue(rest, items.back())) detail::Malformed();
  }
  return items;
}

// Each encodes one field. A message is its fields end to end, and a later one overrides an earlier.
inline std::string Encode(const Field& field) {
  std::string out;
  detail::AppendVarint(out, field.number << 3 | static_cast<uint64_t>(field.type));
  if (field.type == WireType::kVarint) {
    detail::AppendVarint(out, field.integer);
  } else if (field.type == WireType::kBytes) {
    detail::AppendVarint(out, field.bytes.size());
    out += field.bytes;
  } else {
    out.append(reinterpret_cast<const char*>(&field.integer), detail::FixedSize(field.type));
  }
  return out;
}

inline std::string Encode(uint64_t number, int64_t integer) {
  return Encode({number, WireType::kVarint, static_cast<uint64_t>(integer)});
}
inline std::string Encode(uint64_t number, std::string_view bytes) {
  return Encode({number, WireType::kBytes, 0, bytes});
}

}  // namespace gangway::sdk::wire

#endif  // GANGWAY_SDK_WIRE_H_
