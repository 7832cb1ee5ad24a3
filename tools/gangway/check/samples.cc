#include "check/samples.h"

#include <chrono>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_join.h"
#include "gangway/elements.h"

namespace gangway::cli {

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

std::vector<Placement> PlacementsOf(const Subject& subject, DType dtype) {
  std::vector<Placement> placements = {
      {"compact", {2, 4}, {4, 1}},
      {"rank 0", {}, {}},
      {"empty", {0, 3}, {3, 1}},
      {"empty, with strides that mean nothing", {3, 0}, {-7, 5}},
      {"size-1 dimensions, with strides that mean nothing", {1, 8, 1}, {77, 1, -3}},
      {"rank 7", {2, 1, 2, 1, 2, 1, 2}, {8, 8, 4, 4, 2, 2, 1}},
      {.name = "read-only", .shape = {8}, .strides = {1}, .read_only = true},
      {.name = "one byte in", .shape = {8}, .strides = {1}, .extra_bytes = 1},
  };
  if (BitWidth(dtype) >= 8) {
    placements.insert(placements.end(), {
                                            {"64 elements in", {8}, {1}, 64},
                                            {"one element in", {8}, {1}, 1},
                                            {"transposed", {3, 2}, {1, 3}},
                                            {"with gaps", {2, 3}, {16, 2}},
                                            {"broadcast", {3, 4}, {0, 1}},
                                            {"reversed", {2, 3}, {3, -1}, 64},
                                        });
  }
  std::erase_if(placements,
                [&](const Placement& each) { return each.shape.size() > subject.max_rank; });
  return placements;
}

DenseTensor Place(const Placement& placement, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner) {
  const MemoryInfo info = {memory.device(), memory.buffer()->memory_kind(), placement.read_only};
  Ref<Buffer> buffer = Ok(Buffer::Adopt(const_cast<void*>(memory.data()), memory.size_bytes(),
                                        std::pair(owner, memory), info));
  return Ok(DenseTensor::Create(
      std::move(buffer), memory.dtype(), Ok(Layout::Strided(placement.shape, placement.strides)),
      placement.extra_bytes + placement.first_element * BitWidth(memory.dtype()) / 8));
}

DenseHostTensor PlaceOnHost(const Placement& placement, const DenseTensor& memory) {
  return Ok(DenseHostTensor::From(Place(placement, memory)));
}

DenseHostTensor Counting(Dims shape) {
  DenseHostTensor tensor = Ok(DenseHostTensor::Allocate(DType::kFloat32, shape));
  auto* first = static_cast<float*>(Ok(tensor.MutableData()));
  std::iota(first, first + tensor.num_elements(), 0.0F);
  return tensor;
}

DenseHostTensor Noise(DType dtype) {
  std::string bytes(kRoom * BitWidth(dtype) / 8, '\0');
  std::mt19937 random;
  for (char& byte : bytes)
    byte = static_cast<char>(dtype == DType::kBool ? random() % 2 : random());
  return Ok(DenseHostTensor::FromBytes(dtype, {kRoom}, bytes.data(), bytes.size()));
}

std::vector<std::string> AwkwardStrings() {
  return {"", "plain", std::string("a\0b", 3), "\xff\xfe", std::string(1000, 'x'), " "};
}

void ExpectFloats(const DenseHostTensor& tensor, const Floats& expected, std::string_view what) {
  const absl::StatusOr<Floats> values = tensor.ToVector<float>();
  if (values.ok() && *values == expected) return;
  Fail(absl::StrCat(what, " is ", ToString(tensor), ", not {", absl::StrJoin(expected, ", "), "}"));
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
  Fail(absl::StrCat(what, " is ", ToString(tensor, 8), ", not ", ToString(expected, 8)));
}

}  // namespace gangway::cli
