#include "error.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace gangway::pytorch {
namespace {

gw_code CodeOf(const c10::Error& failure, std::string_view message) {
  if (dynamic_cast<const c10::NotImplementedError*>(&failure) != nullptr) return GW_UNIMPLEMENTED;
  if (dynamic_cast<const c10::IndexError*>(&failure) != nullptr) return GW_OUT_OF_RANGE;
  // The host allocator throws a plain c10::Error.
  if (dynamic_cast<const c10::OutOfMemoryError*>(&failure) != nullptr ||
      message.find("DefaultCPUAllocator") != std::string_view::npos) {
    return GW_RESOURCE_EXHAUSTED;
  }
  return GW_INVALID_ARGUMENT;
}

gw_code Report(const c10::Error& failure, gw_error* error) {
  const std::string_view message = failure.what_without_backtrace();
  // For a missing kernel, what follows the first sentence is a dump of the dispatch table.
  const size_t end = message.find(" This could be because the operator doesn't exist");
  std::array<char, 512> sentence{};
  if (end != std::string_view::npos) {
    message.copy(sentence.data(), std::min(end, sentence.size() - 1));
  }
  error->set(error, sentence[0] != '\0' ? sentence.data() : failure.what_without_backtrace());
  return CodeOf(failure, message);
}

}  // namespace

gw_code ReportException(gw_error* error) noexcept {
  try {
    throw;
  } catch (const c10::Error& failure) {
    return Report(failure, error);
  } catch (...) {
    return sdk::ReportException(error);
  }
}

}  // namespace gangway::pytorch
