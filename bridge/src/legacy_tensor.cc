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
absl::StatusOr<void*> LegacyTensor::Borrow() const { return value_->Borrow(); }

namespace internal {

const DenseTensor* TensorModel<LegacyTensor>::Memory(const LegacyTensor& tensor) {
  return tensor.value().home();
}

MemoryTraits TensorModel<LegacyTensor>::Traits(const LegacyTensor& tensor) {
  return tensor.value().traits();
}

Storage* TensorModel<LegacyTensor>::GetStorage(const LegacyTensor& tensor, Sequencer* sequencer) {
  return tensor.value().storage(sequencer);
}

}  // namespace internal
}  // namespace gangway
