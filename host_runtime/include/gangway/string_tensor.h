// An immutable host tensor of byte strings, which may hold any bytes.
#ifndef GANGWAY_STRING_TENSOR_H_
#define GANGWAY_STRING_TENSOR_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gangway/device.h"
#include "gangway/dtype.h"
#include "gangway/layout.h"

namespace gangway {

class StringHostTensor {
 public:
  static constexpr std::string_view kTypeName = "string_host";

  // `strings` are in row-major order.
  static absl::StatusOr<StringHostTensor> Create(Dims shape, std::vector<std::string> strings);

  DType dtype() const { return DType::kString; }
  Dims shape() const { return layout_.shape(); }
  Device device() const { return Device::Cpu(); }
  const std::vector<std::string>& strings() const { return *strings_; }
  size_t size_bytes() const { return size_bytes_; }

 private:
  StringHostTensor() = default;

  Layout layout_;
  std::shared_ptr<const std::vector<std::string>> strings_;
  size_t size_bytes_ = 0;
};

}  // namespace gangway

#endif  // GANGWAY_STRING_TENSOR_H_
