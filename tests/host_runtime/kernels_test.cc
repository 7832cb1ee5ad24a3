// The strided copy and the elementwise kernels, against scalar loops.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "host_runtime/src/elementwise.h"
#include "host_runtime/src/strided_copy.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

using internal::CopyPlan;
using internal::ElementwiseOp;

// A tensor of random bytes in a buffer that only just holds it, with its dimensions shuffled,
// padded and reversed at random. Only a source may repeat elements.
DenseHostTensor RandomlyLaidOut(DType dtype, Dims shape, bool source, std::mt19937& random) {
  std::vector<size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random() % 2 == 0) std::ranges::shuffle(order, random);
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (const size_t dim : order) {
    if (random() % 5 == 0) stride += 1 + static_cast<int64_t>(random() % 3);
    strides[dim] = source && random() % 8 == 0 ? 0 : random() % 5 == 0 ? -stride : stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  const Layout layout = Layout::Strided(shape, strides).value();
  const int64_t size = BitWidth(dtype) / 8;
  const int64_t skew = random() % 2 == 0 ? 0 : static_cast<int64_t>(random() % 16);
  const DenseHostTensor bytes = Pattern(
      DType::kUInt8, {skew + (layout.end_offset() - layout.begin_offset()) * size}, random());
  return Ok(
      DenseHostTensor::Create(bytes.buffer(), dtype, layout, skew - layout.begin_offset() * size));
}

int64_t ByteOffsetOf(const DenseTensor& tensor, int64_t element) {
  int64_t offset = 0;
  for (size_t dim = tensor.shape().size(); dim-- > 0; element /= tensor.shape()[dim]) {
    offset += element % tensor.shape()[dim] * tensor.strides()[dim];
  }
  return static_cast<int64_t>(tensor.byte_offset()) + offset * BitWidth(tensor.dtype()) / 8;
}

std::string WholeBuffer(const DenseTensor& tensor) {
  const auto* bytes = static_cast<const char*>(tensor.buffer()->data());
  return {bytes, bytes + tensor.buffer()->size()};
}

TEST_CASE("a strided copy, whole or in pieces, writes its elements and no other byte") {
  using enum DType;
  std::mt19937 random(1);
  for (const DType dtype : {kUInt8, kFloat16, kFloat32, kInt64, kComplex128}) {
    for (int round = 0; round < 150; ++round) {
      std::vector<int64_t> shape(random() % 8);
      for (int64_t& size : shape) {
        size = random() % 40 == 0 ? 0 : 1 + static_cast<int64_t>(random() % (14 / shape.size()));
      }
      const DenseHostTensor from = RandomlyLaidOut(dtype, shape, /*source=*/true, random);
      const DenseHostTensor to = RandomlyLaidOut(dtype, shape, /*source=*/false, random);
      CAPTURE(Name(dtype), round, shape, ToString(from.strides()), ToString(to.strides()));

      const size_t size = BitWidth(dtype) / 8;
      const std::string source = WholeBuffer(from);
      std::string gathered;
      std::string expected = WholeBuffer(to);
      for (int64_t i = 0; i < from.num_elements(); ++i) {
        gathered.append(source, ByteOffsetOf(from, i), size);
        expected.replace(ByteOffsetOf(to, i), size, source, ByteOffsetOf(from, i), size);
      }
      REQUIRE((BytesOf(from) == gathered));

      const CopyPlan plan = CopyPlan::Between(from, to);
      const auto cut = static_cast<int64_t>(random() % (plan.count + 1));
      plan.Run(from.data(), Ok(to.MutableData()), cut, plan.count - cut);
      plan.Run(from.data(), Ok(to.MutableData()), 0, cut);
      REQUIRE((WholeBuffer(to) == expected));
    }
  }
}

TEST_CASE("a compact tensor of any dtype is copied as one run") {
  for (const DType dtype : AllDTypes()) {
    if (!IsDense(dtype)) continue;
    const DenseHostTensor tensor = Pattern(dtype, {3, 1, 7});
    CAPTURE(Name(dtype));
    CHECK(CopyPlan::Gather(tensor).contiguous());
    CHECK((BytesOf(tensor) == WholeBuffer(tensor)));
  }
}

TEST_CASE("a copy merges the dimensions that it can, and moves the widest aligned unit") {
  const auto plan = [](Dims shape, Dims strides, size_t offset) {
    const CopyPlan made = CopyPlan::Gather(Ok(DenseTensor::Create(
        Ok(Buffer::Allocate(4096)), DType::kFloat32, Ok(Layout::Strided(shape, strides)), offset)));
    return absl::StrCat(made.dims.size(), " dims of ", made.unit);
  };
  CHECK(plan({2, 3, 8}, {32, 8, 1}, 0) == "2 dims of 16");
  CHECK(plan({2, 3, 8}, {32, 8, 1}, 8) == "2 dims of 8");
  CHECK(plan({2, 3, 8}, {48, 16, 2}, 0) == "1 dims of 4");
}

TEST_CASE("elementwise kernels match scalar code at any length and offset, in place too") {
  using Limits = std::numeric_limits<float>;
  const Floats specials = {Limits::quiet_NaN(),
                           Limits::infinity(),
                           -Limits::infinity(),
                           Limits::denorm_min(),
                           Limits::max(),
                           0.0F,
                           -0.0F,
                           1.5F,
                           -0.1F,
                           3,
                           -7};
  const auto same = [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : std::bit_cast<int>(a) == std::bit_cast<int>(b);
  };
  std::mt19937 random(1);
  for (const ElementwiseOp op : {ElementwiseOp::kAdd, ElementwiseOp::kMul, ElementwiseOp::kRelu}) {
    for (int64_t count = 0; count <= 140; ++count) {
      const auto first = static_cast<int64_t>(random() % 16);
      // Both inputs, then an output of its own, each with a margin that must stay as it is.
      std::vector<Floats> arrays(3, Floats(first + count + 16));
      for (Floats& array : arrays) {
        std::ranges::generate(array, [&] { return specials[random() % specials.size()]; });
      }
      Floats& out = arrays[random() % 3];
      Floats expected = out;
      for (int64_t i = first; i < first + count; ++i) {
        const float a = arrays[0][i];
        expected[i] = op == ElementwiseOp::kAdd   ? a + arrays[1][i]
                      : op == ElementwiseOp::kMul ? a * arrays[1][i]
                      : std::isnan(a) || a >= 0   ? a
                                                  : 0;
      }
      const float* b = op == ElementwiseOp::kRelu ? nullptr : &arrays[1][first];
      internal::RunElementwise(op, &arrays[0][first], b, &out[first], count);
      CAPTURE(op, count, first);
      REQUIRE(std::ranges::equal(out, expected, same));
    }
  }
}

}  // namespace
}  // namespace gangway::test
