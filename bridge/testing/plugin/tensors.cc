#include "tensors.h"

#include <chrono>
#include <numeric>
#include <thread>

#include "gangway/elements.h"

namespace gangway::testing {

gw_owner Drops::AbiOwner() {
  ++lent_;
  return {&dropped_, [](void* dropped) { ++*static_cast<std::atomic<int>*>(dropped); }};
}

std::shared_ptr<void> Drops::Owner() {
  const gw_owner owner = AbiOwner();
  return {owner.context, owner.drop};
}

void Drops::ExpectNone(std::string_view while_what) const {
  Expect(dropped_ == 0, "the memory's owner was dropped ", while_what);
}

void Drops::ExpectAll() const {
  for (int i = 0; i < 1000 && dropped_ < lent_; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Expect(dropped_ >= lent_, "the memory's owner was not dropped after its last user: a leak");
  Expect(dropped_ == lent_, "the memory's owner was dropped more than once");
}

std::vector<Sample> SamplesOf(const Subject& subject, DType dtype) {
  std::vector<Sample> samples;
  for (const std::vector<int64_t>& shape : SampleShapes()) {
    const bool is_corner = shape.empty() || std::ranges::count(shape, 0) != 0;
    if (shape.size() > subject.max_rank) continue;
    if (dtype != DType::kFloat32 && !samples.empty() && !is_corner) continue;
    const Sample compact = samples.emplace_back(dtype, shape);
    for (const Arrangement odd : compact.OddArrangements())
      samples.emplace_back(compact).arrangement = odd;
  }
  return samples;
}

DenseTensor Place(const Sample& sample, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner) {
  const MemoryInfo info = {memory.device(), memory.buffer()->memory_kind(),
                           sample.arrangement == Arrangement::kReadOnly};
  Ref<Buffer> buffer = Ok(Buffer::Adopt(const_cast<void*>(memory.data()), memory.size_bytes(),
                                        std::pair(owner, memory), info));
  const Sample::Placement placement = Ok(sample.Place());
  return Ok(DenseTensor::Create(std::move(buffer), sample.dtype, placement.layout,
                                placement.byte_offset));
}

DenseHostTensor PlaceOnHost(const Sample& sample, const DenseTensor& memory) {
  return Ok(DenseHostTensor::From(Place(sample, memory)));
}

DenseHostTensor Counting(Dims shape) {
  DenseHostTensor tensor = Ok(DenseHostTensor::Allocate(DType::kFloat32, shape));
  auto* first = static_cast<float*>(Ok(tensor.MutableData()));
  std::iota(first, first + tensor.num_elements(), 0.0F);
  return tensor;
}

DenseHostTensor Noise(DType dtype) {
  std::vector<uint8_t> bytes(kRoom * BitWidth(dtype) / 8);
  FillElements(dtype, /*seed=*/0, absl::MakeSpan(bytes));
  return Ok(DenseHostTensor::FromBytes(dtype, {kRoom}, bytes.data(), bytes.size()));
}

std::vector<std::string> AwkwardStrings() {
  return {"", "plain", std::string("a\0b", 3), "\xff\xfe", std::string(1000, 'x'), " "};
}

void ExpectFloats(const DenseHostTensor& tensor, const Floats& expected, std::string_view what) {
  const absl::StatusOr<Floats> values = tensor.ToVector<float>();
  if (values.ok() && *values == expected) return;
  Fail(internal::Cat(what, " is ", ToString(tensor), ", not {", internal::Join(expected, ", "),
                     "}"));
}

void ExpectSame(const DenseHostTensor& tensor, const DenseHostTensor& expected,
                std::string_view what) {
  const auto bytes_of = [](const DenseHostTensor& each) {
    std::string bytes(each.size_bytes(), '\0');
    each.CopyTo(bytes.data());
    return bytes;
  };
  if (tensor.dtype() == expected.dtype() && tensor.shape() == expected.shape() &&
      bytes_of(tensor) == bytes_of(expected)) {
    return;
  }
  Fail(internal::Cat(what, " is ", ToString(tensor, 8), ", not ", ToString(expected, 8)));
}

}  // namespace gangway::testing
