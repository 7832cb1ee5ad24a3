// Reads what an ATen schema says of writes.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_SCHEMA_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_SCHEMA_H_

#include <ATen/core/function_schema.h>

#include <optional>

namespace gangway::pytorch {

inline bool IsWritten(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

// The argument that a result is, if the op writes it and returns it.
inline std::optional<size_t> WrittenAndReturned(const c10::FunctionSchema& schema,
                                                const c10::Argument& result) {
  if (!IsWritten(result)) return std::nullopt;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other != nullptr && other->beforeSets() == result.alias_info()->beforeSets()) return i;
  }
  return std::nullopt;
}

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_SCHEMA_H_
