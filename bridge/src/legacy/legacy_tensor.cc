#include "gangway/legacy_tensor.h"

#include "legacy_value.h"

namespace gangway {

LegacyTensor::LegacyTensor(Ref<internal::LegacyValue> value) : value_(std::move(value)) {}
LegacyTensor::LegacyTensor(const LegacyTensor& other) = default;
LegacyTensor::LegacyTensor(LegacyTensor&& other) noexcept = default;
LegacyTensor& LegacyTensor::operator=(const LegacyTensor& other) = default;
LegacyTensor& LegacyTensor::operator=(LegacyTensor&& other) noexcept = default;
LegacyTensor::~LegacyTensor() = default;

TensorType LegacyTensor::type() const { return value_->plugin().type(); }
DType LegacyTensor::dtype() const { return value_->dtype(); }
Dims LegacyTensor::shape() const { return value_->shape(); }
Device LegacyTensor::device() const { return value_->device(); }
size_t LegacyTensor::size_bytes() const { return value_->size_bytes(); }
absl::StatusOr<void*> LegacyTensor::Borrow(const CallOptions& options) const {
  return value_->Borrow(options);
}

namespace internal {

Ref<TensorBox> Boxing<LegacyTensor>::Box(LegacyTensor tensor) { return std::move(tensor.value_); }

const LegacyTensor* Boxing<LegacyTensor>::Unbox(const TensorBox& box) {
  if (box.kind() != TensorBox::Kind::kLegacy) return nullptr;
  return &static_cast<const LegacyValue&>(box).as_tensor();
}

}  // namespace internal
}  // namespace gangway
