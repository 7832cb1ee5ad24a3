// Protobuf's wire format, in which the C API gives and takes definitions. A protobuf library would
// have to be the very one that TensorFlow was built with.
#ifndef GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_WIRE_H_
#define GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_WIRE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gangway::tf {

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

struct Field {
  uint64_t number;
  WireType type;
  uint64_t integer = 0;    // a varint, or the bits of a fixed-size number
  std::string_view bytes;  // of a string, a message or a packed list
};

// The fields of a message, in order. Nothing if it is malformed.
std::optional<std::vector<Field>> TryReadFields(std::string_view message);
// The same, for one that TensorFlow has made.
std::vector<Field> ReadFields(std::string_view message);
// One field of that type for each number in a packed list, or else `field` itself.
std::vector<Field> Unpack(const Field& field, WireType type);

// Each encodes one field. A message is its fields end to end, and a later one overrides an earlier.
std::string Encode(const Field& field);
inline std::string Encode(uint64_t number, int64_t integer) {
  return Encode({number, WireType::kVarint, static_cast<uint64_t>(integer)});
}
inline std::string Encode(uint64_t number, std::string_view bytes) {
  return Encode({number, WireType::kBytes, 0, bytes});
}

}  // namespace gangway::tf

#endif  // GANGWAY_BRIDGE_PLUGINS_TENSORFLOW_WIRE_H_
