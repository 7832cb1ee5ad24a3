#include "gangway/string_tensor.h"

#include <utility>

#include "host_runtime/internal/base/status.h"

namespace gangway {

absl::StatusOr<StringHostTensor> StringHostTensor::Create(Dims shape,
                                                          std::vector<std::string> strings) {
  StringHostTensor tensor;
  GW_ASSIGN_OR_RETURN(tensor.layout_, Layout::Compact(shape));
  if (std::cmp_not_equal(strings.size(), tensor.layout_.num_elements())) {
    return internal::InvalidArgument("shape ", ToString(shape), " holds ",
                                     tensor.layout_.num_elements(), " strings, but ",
                                     strings.size(), " were given");
  }
  for (const std::string& string : strings) tensor.size_bytes_ += string.size();
  tensor.strings_ = std::make_shared<const std::vector<std::string>>(std::move(strings));
  return tensor;
}

}  // namespace gangway
