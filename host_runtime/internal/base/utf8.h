// Text for JSON. Names come from plugins and users, and may hold any bytes.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_UTF8_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_UTF8_H_

#include <string>
#include <string_view>

#include "llvm/Support/JSON.h"

namespace gangway::internal {

// Replaces what is not UTF-8 with U+FFFD.
inline std::string Utf8(std::string_view text) {
  return llvm::json::isUTF8(text) ? std::string(text) : llvm::json::fixUTF8(text);
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_UTF8_H_
