// The arguments and results of ops.
#ifndef GANGWAY_VALUE_H_
#define GANGWAY_VALUE_H_

#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "gangway/tensor_handle.h"

namespace gangway {

// A tensor, a scalar, a string, a dtype, a device, a list of values, or none. Braces make a list:
// `{1, 2}` and `{x}` are lists, `Value::List{}` is an empty one, and `{}` is none.
class Value {
 public:
  using None = std::monostate;
  using List = std::vector<Value>;

  Value() = default;
  Value(std::nullopt_t /*none*/) {}
  Value(std::nullptr_t /*none*/) {}
  template <typename T>
    requires(!std::same_as<std::remove_cvref_t<T>, Value> && std::convertible_to<T, TensorHandle>)
  Value(T&& tensor)
      : value_(std::in_place_type<TensorHandle>, std::forward<T>(tensor)) {
  }  // NOLINT(*-value-param)
  // An integer that int64_t cannot hold fails the op that it is given to.
  template <std::integral T>
  Value(T number)
      : value_(static_cast<std::conditional_t<std::same_as<T, bool>, bool, int64_t>>(number)) {
    if constexpr (std::is_unsigned_v<T> && sizeof(T) == sizeof(int64_t)) {
      if (!std::in_range<int64_t>(number)) {
        value_ = TensorHandle(absl::StatusOr<AnyTensor>(
            absl::InvalidArgumentError("the argument " + std::to_string(number) +
                                       " does not fit in int64. Pass it as a tensor.")));
      }
    }
  }
  Value(double number) : value_(number) {}
  Value(std::complex<double> number) : value_(number) {}
  Value(std::string text) : value_(std::move(text)) {}
  Value(std::string_view text) : value_(std::string(text)) {}
  // A null one is none.
  Value(const char* text) {
    if (text != nullptr) value_ = std::string(text);
  }
  Value(DType dtype) : value_(dtype) {}
  Value(Device device) : value_(device) {}
  Value(List list) : value_(std::move(list)) {}
  Value(std::initializer_list<Value> list) : value_(List(list)) {}
  Value(Dims dims) : value_(List(dims.begin(), dims.end())) {}

  // Null unless it holds a T: None, TensorHandle, bool, int64_t, double, std::complex<double>,
  // std::string, DType, Device or List.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value_);
  }
  template <typename T>
  T* As() {
    return std::get_if<T>(&value_);
  }

 private:
  std::variant<None, TensorHandle, bool, int64_t, double, std::complex<double>, std::string, DType,
               Device, List>
      value_;
};

using Values = absl::InlinedVector<Value, 1>;

// A named argument: a TensorFlow attribute, or a PyTorch keyword.
struct Attr {
  std::string name;
  Value value;
};

// The name of an attribute that any op takes: a tensor, or a list of them, that its first results
// are to be written into. Each must have that result's dtype and shape.
inline constexpr char kInto[] = "into";

}  // namespace gangway

#endif  // GANGWAY_VALUE_H_
