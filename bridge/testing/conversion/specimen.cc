#include "specimen.h"

#include <algorithm>
#include <cstring>

namespace gangway::testing {
namespace {

// Large in every floating-point type, so that no tolerance hides it.
constexpr int kSpoiltByte = 0x5b;

void* BytesToWrite(const DenseTensor& tensor) { return const_cast<void*>(tensor.buffer()->data()); }

class Loan final : public OneShotAllocator<std::shared_ptr<void>> {
 public:
  Loan(const Buffer& block, std::shared_ptr<void> owner, bool read_only)
      : OneShotAllocator(block.handle(), block.size(), std::move(owner),
                         {block.device(), block.memory_kind(), read_only}),
        address_(const_cast<void*>(block.data())) {}

  void* HostAddress(void* /*handle*/) const override { return address_; }

 private:
  void* const address_;
};

}  // namespace

absl::StatusOr<AnyTensor> Typed(const DenseTensor& tensor, Device device) {
  if (device.is_host()) return DenseHostTensor::From(tensor);
  if (device.is_gpu()) return DenseGpuTensor::From(tensor);
  return DenseDeviceTensor::From(tensor);
}

absl::StatusOr<DenseTensor> DenseOn(Runtime& runtime, const TensorHandle& tensor, Device device,
                                    CopyPolicy copy) {
  const CallOptions options = {.device = device, .copy = copy};
  if (device.is_host()) return runtime.Get<DenseHostTensor>(tensor, options);
  if (device.is_gpu()) return runtime.Get<DenseGpuTensor>(tensor, options);
  return runtime.Get<DenseDeviceTensor>(tensor, options);
}

absl::StatusOr<Specimen> Specimen::Create(Runtime& runtime, const Sample& sample,
                                          const Ref<Allocator>& allocator) {
  GW_ASSIGN_OR_RETURN(const Sample::Placement placement, sample.Place());
  const int64_t size = placement.allocation_size;
  GW_ASSIGN_OR_RETURN(const auto bytes, DenseHostTensor::Allocate(DType::kUInt8, {size}));
  const auto all = absl::MakeSpan(static_cast<uint8_t*>(BytesToWrite(bytes)), size);
  std::ranges::fill(all, kSpoiltByte);
  FillElements(sample.dtype, sample.seed, all.subspan(placement.lowest_byte));
  GW_ASSIGN_OR_RETURN(DenseHostTensor values,
                      DenseHostTensor::Create(bytes.buffer(), sample.dtype, placement.layout,
                                              placement.byte_offset));
  if (!sample.device.is_host()) {
    GW_ASSIGN_OR_RETURN(DenseTensor block,
                        DenseOn(runtime, bytes, sample.device, CopyPolicy::kAlways));
    GW_RETURN_IF_ERROR(runtime.Synchronize());
    return Specimen(sample, std::move(values), std::move(block));
  }
  GW_ASSIGN_OR_RETURN(DenseHostTensor block,
                      DenseHostTensor::Allocate(DType::kUInt8, {size}, allocator));
  std::memcpy(BytesToWrite(block), all.data(), size);
  return Specimen(sample, std::move(values), std::move(block));
}

absl::StatusOr<DenseTensor> Specimen::Lend() const {
  const DenseTensor& block = shared_->block;
  const auto give_back = [shared = shared_, spoil = on_host()](void* data) {
    if (spoil) std::memset(data, kSpoiltByte, shared->block.size_bytes());
    shared->given_back = true;
  };
  const auto loan = MakeRef<Loan>(
      *block.buffer(), std::shared_ptr<void>(BytesToWrite(block), give_back), read_only_);
  GW_ASSIGN_OR_RETURN(Ref<Buffer> buffer, Buffer::Allocate(block.size_bytes(), loan));
  shared_->address = buffer->data();
  return DenseTensor::Create(std::move(buffer), values_.dtype(), values_.layout(),
                             values_.byte_offset());
}

bool Specimen::Contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_->address) <=
         shared_->block.size_bytes();
}

bool Specimen::Intact() const {
  const DenseTensor& block = shared_->block;
  return std::memcmp(block.data(), values_.buffer()->data(), block.size_bytes()) == 0;
}

void Specimen::Overwrite(const Specimen& other) const {
  const DenseTensor& block = shared_->block;
  std::memcpy(BytesToWrite(block), other.values_.buffer()->data(), block.size_bytes());
}

absl::StatusOr<void*> WatchedAllocator::Allocate(size_t size, Stream* stream) {
  if (calls_++ >= first_failure_) {
    return absl::ResourceExhaustedError("out of memory, as the check pretends");
  }
  GW_ASSIGN_OR_RETURN(void* data, inner_->Allocate(size, stream));
  if (info().device.is_host()) std::memset(data, kSpoiltByte, size);
  ++live_;
  return data;
}

void WatchedAllocator::Deallocate(void* data, size_t size, Stream* stream) {
  inner_->Deallocate(data, size, stream);
  --live_;
}

}  // namespace gangway::testing
