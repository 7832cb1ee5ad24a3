// A value that lives in a legacy runtime: what a fallback op returns.
#ifndef GANGWAY_LEGACY_TENSOR_H_
#define GANGWAY_LEGACY_TENSOR_H_

#include <string_view>
#include <utility>

#include "gangway/any_tensor.h"
#include "gangway/context.h"

namespace gangway {

namespace internal {
class LegacyValue;
}

// Its tensor type is its plugin's name. A value with no dense form has the dtype kOpaque.
class LegacyTensor {
 public:
  static constexpr std::string_view kTypeName{};  // see type()

  TensorType type() const;
  DType dtype() const;
  Dims shape() const;
  // Where its bytes are, whatever the legacy runtime's label says.
  Device device() const;
  size_t size_bytes() const;

  // The legacy runtime's own C handle, valid while this tensor or a copy of it lives. Takes no
  // reference. What the framework queues from this thread afterwards comes after the work that
  // Gangway has queued on the tensor. In a runtime that can write tensors, the memory is yours to
  // write from now on, so Gangway stops caching copies of it. Of `options`, only `stream` and
  // `intercepted` count.
  absl::StatusOr<void*> Borrow(const CallOptions& options = {}) const;

  LegacyTensor(const LegacyTensor& other);
  LegacyTensor(LegacyTensor&& other) noexcept;
  LegacyTensor& operator=(const LegacyTensor& other);
  LegacyTensor& operator=(LegacyTensor&& other) noexcept;
  ~LegacyTensor();

  // For the library's own use.
  explicit LegacyTensor(Ref<internal::LegacyValue> value);
  internal::LegacyValue& value() const { return *value_; }

 private:
  friend struct internal::Boxing<LegacyTensor>;

  Ref<internal::LegacyValue> value_;
};

template <>
struct internal::Boxing<LegacyTensor> {
  static Ref<TensorBox> Box(LegacyTensor tensor);
  static const LegacyTensor* Unbox(const TensorBox& box);
};

}  // namespace gangway

#endif  // GANGWAY_LEGACY_TENSOR_H_
