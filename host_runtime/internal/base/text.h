// Abseil's string functions, alike in every version. That of 2022, which Debian 12 and the wheel
// have, would print a DType as a number, and in Debian its string_view is not the standard one.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TEXT_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TEXT_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gangway::internal {

inline absl::string_view ToAbseil(std::string_view text) { return {text.data(), text.size()}; }

inline std::string_view MessageOf(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

struct TextSink {
  void Append(std::string_view more) { text += more; }

  std::string text;
};

template <typename Part>
decltype(auto) ToPiece(const Part& part) {
  if constexpr (std::is_same_v<Part, std::string_view>) {
    return ToAbseil(part);
  } else if constexpr (requires(TextSink sink) { AbslStringify(sink, part); }) {
    TextSink sink;
    AbslStringify(sink, part);
    return std::string(std::move(sink.text));
  } else {
    return (part);
  }
}

// absl::StrCat, which the linter keeps out of the library.
template <typename... Parts>
std::string Cat(const Parts&... parts) {
  return absl::StrCat(ToPiece(parts)...);
}

template <typename Range>
std::string Join(const Range& parts, std::string_view separator) {
  return absl::StrJoin(parts, ToAbseil(separator),
                       [](std::string* text, const auto& part) { *text += Cat(part); });
}

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_TEXT_H_
