// The strided copy and the elementwise kernels, against scalar loops.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "host_runtime/internal/kernels/copy_plan.h"
#include "host_runtime/internal/kernels/elementwise.h"
#include "tests/support/runtimes.h"

namespace gangway::test {
namespace {

using internal::CopyPlan;
using internal::Cpu;
using internal::ElementwiseOp;

// Each instruction set that this machine has, both as it is used on small data and with the threads
// and streaming stores of large data.
std::vector<Cpu> EveryCpu(const std::shared_ptr<WorkQueue>& pool) {
  std::vector<Cpu> cpus;
  for (const internal::VectorKernels& vectors : internal::SupportedVectorKernels()) {
    cpus.push_back({.vectors = &vectors});
    cpus.push_back({{pool, 3}, &vectors, /*grain_bytes=*/64, /*streaming_bytes=*/0});
  }
  return cpus;
}

// A tensor of random bytes, misaligned half the time. Its last byte is the last of a heap block, so
// that AddressSanitizer sees a vector that reads past it.
DenseHostTensor LaidOut(DType dtype, Dims shape, Dims strides, std::mt19937& random) {
  const Layout layout = Layout::Strided(shape, strides).value();
  const int64_t element = BitWidth(dtype) / 8;
  const int64_t skew = random() % 2 == 0 ? 0 : static_cast<int64_t>(random() % 16);
  const int64_t size = skew + (layout.end_offset() - layout.begin_offset()) * element;
  void* block = nullptr;
  REQUIRE(posix_memalign(&block, internal::kCacheLineBytes, std::max<int64_t>(size, 1)) == 0);
  uint64_t noise = random();
  for (int64_t at = 0; at < size; at += 8) {
    noise = (noise ^ noise >> 29) * 6364136223846793005 + 1;
    std::memcpy(static_cast<char*>(block) + at, &noise, size - at < 8 ? size - at : 8);
  }
  return Ok(DenseHostTensor::Create(
      Ok(Buffer::Adopt(block, size, std::shared_ptr<void>(block, std::free))), dtype, layout,
      skew - layout.begin_offset() * element));
}

// The dimensions are shuffled, padded and reversed at random. Only a source may repeat elements.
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
  return LaidOut(dtype, shape, strides, random);
}

void CopyNaively(const char* from, char* to, int64_t element, size_t rank, const int64_t* shape,
                 const int64_t* from_strides, const int64_t* to_strides) {
  if (rank == 0) std::memcpy(to, from, element);
  for (int64_t i = 0; rank != 0 && i < *shape; ++i) {
    CopyNaively(from + i * *from_strides * element, to + i * *to_strides * element, element,
                rank - 1, shape + 1, from_strides + 1, to_strides + 1);
  }
}

std::string WholeBuffer(const DenseTensor& tensor) {
  const auto* bytes = static_cast<const char*>(tensor.buffer()->data());
  return {bytes, bytes + tensor.buffer()->size()};
}

constexpr DType kEverySize[] = {DType::kUInt8, DType::kFloat16, DType::kFloat32, DType::kInt64,
                                DType::kComplex128};

// Copies on every CPU, whole or in two parts, and checks all of the destination's buffer.
void CheckCopy(const std::vector<Cpu>& cpus, const DenseHostTensor& from, const DenseHostTensor& to,
               std::mt19937& random) {
  CAPTURE(Name(from.dtype()), ToString(from.shape()), ToString(from.strides()),
          ToString(to.strides()), from.byte_offset(), to.byte_offset());
  const std::string before = WholeBuffer(to);
  std::string expected = before;
  if (from.num_elements() != 0) {
    CopyNaively(static_cast<const char*>(from.data()), expected.data() + to.byte_offset(),
                BitWidth(from.dtype()) / 8, from.shape().size(), from.shape().data(),
                from.strides().data(), to.strides().data());
  }
  const CopyPlan plan = CopyPlan::Between(from, to);
  auto* target = static_cast<char*>(Ok(to.MutableData()));
  for (const Cpu& cpu : cpus) {
    const auto cut = random() % 3 == 0 ? static_cast<int64_t>(random() % (plan.count + 1)) : 0;
    CAPTURE(cpu.vectors->name, cpu.streaming_bytes, cut);
    before.copy(target - to.byte_offset(), before.size());
    plan.Run(cpu, from.data(), target, cut, plan.count - cut);
    plan.Run(cpu, from.data(), target, 0, cut);
    REQUIRE((WholeBuffer(to) == expected));
  }
}

DenseHostTensor Compactly(DType dtype, Dims shape, std::mt19937& random) {
  return LaidOut(dtype, shape, Ok(Layout::Compact(shape)).strides(), random);
}

TEST_CASE("a strided copy, whole or in pieces, writes its elements and no other byte") {
  const auto pool = MakeThreadPool(2);
  const std::vector<Cpu> cpus = EveryCpu(pool);
  std::mt19937 random(1);
  for (const DType dtype : kEverySize) {
    for (int round = 0; round < 300; ++round) {
      // Half have many short dimensions, and half have a few that are longer than a vector.
      std::vector<int64_t> shape(round % 2 == 0 ? random() % 8 : 2 + random() % 2);
      for (int64_t& size : shape) {
        size = random() % 40 == 0 ? 0 : 1 + static_cast<int64_t>(random() % (14 / shape.size()));
      }
      for (int i = 0; i < round % 2 * 2; ++i) {
        shape[random() % shape.size()] = 1 + static_cast<int64_t>(random() % 80);
      }
      const DenseHostTensor from = RandomlyLaidOut(dtype, shape, /*source=*/true, random);
      CheckCopy(cpus, from,
                random() % 2 == 0 ? Compactly(dtype, shape, random)
                                  : RandomlyLaidOut(dtype, shape, /*source=*/false, random),
                random);
    }
  }
}

TEST_CASE("channels are split, joined, dropped and reversed at any length") {
  const auto pool = MakeThreadPool(2);
  const std::vector<Cpu> cpus = EveryCpu(pool);
  std::mt19937 random(2);
  for (const DType dtype : kEverySize) {
    for (int64_t channels = 1; channels <= 5; ++channels) {
      for (const int64_t pixels : {1, 7, 16, 31, 32, 33, 64, 191}) {
        for (const int64_t kept : {channels, std::max<int64_t>(channels - 1, 1)}) {
          const std::vector<int64_t> shape = {pixels, kept};
          const DenseHostTensor planes = LaidOut(dtype, shape, {1, pixels}, random);
          for (const int64_t order : {1, -1}) {
            const DenseHostTensor image = LaidOut(dtype, shape, {channels, order}, random);
            CheckCopy(cpus, image, planes, random);
            CheckCopy(cpus, LaidOut(dtype, shape, {1, pixels}, random), image, random);
          }
        }
      }
    }
  }
}

TEST_CASE("a copy of many tiles is right at their edges") {
  const auto pool = MakeThreadPool(2);
  const std::vector<Cpu> cpus = EveryCpu(pool);
  std::mt19937 random(3);
  for (const DType dtype : kEverySize) {
    const auto check = [&](Dims shape, Dims strides) {
      CheckCopy(cpus, LaidOut(dtype, shape, strides, random), Compactly(dtype, shape, random),
                random);
    };
    const int64_t size = BitWidth(dtype) / 8;
    const int64_t rows = std::min<int64_t>(256, 1024 / size) + 3;
    const int64_t columns = (128 << 10) / (rows - 3) / size;
    check({rows, columns + 17}, {1, rows});
    check({rows, 2 * columns}, {-1, rows});  // rows that crowd the cache
    const int64_t many = (48 << 10) / size + 5;
    check({many, 3}, {1, many});
    check({3, many}, {1, 3});
    check({many / 9, 3, 3}, {9, 1, 3});  // tiny matrices, which are copied along the batch
    check({2, many / 9, 2, 2}, {1, -12, 6, 2});
    for (const int64_t step : {-2, -1, 0, 1, 2}) check({2, many}, {3 * many, step});
  }
}

TEST_CASE("runs of any number of bytes are transposed whole") {
  const auto pool = MakeThreadPool(2);
  const std::vector<Cpu> cpus = EveryCpu(pool);
  std::mt19937 random(4);
  for (int64_t run = 1; run <= 260; run += run < 70 ? 1 : 29) {
    const std::vector<int64_t> shape = {9, 19, run};
    CheckCopy(cpus, LaidOut(DType::kUInt8, shape, {run, 9 * run, 1}, random),
              Compactly(DType::kUInt8, shape, random), random);
  }
}

TEST_CASE("a destination whose elements share a place gets one of them, from one thread") {
  const auto queue = std::make_shared<ManualQueue>();
  const DenseHostTensor from = Iota({500, 100});
  const DenseHostTensor row = Iota({100});
  const DenseHostTensor to = Ok(DenseHostTensor::Create(row.buffer(), DType::kFloat32,
                                                        Ok(Layout::Strided({500, 100}, {0, 1}))));
  const CopyPlan plan = CopyPlan::Between(from, to);
  plan.Run(EveryCpu(queue)[1], from.data(), Ok(to.MutableData()), 0, plan.count);
  CHECK(queue->size() == 0);
  const Floats written = Ok(row.ToVector<float>());
  for (int i = 0; i < 100; ++i) CHECK(static_cast<int>(written[i]) % 100 == i);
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
  const auto pool = MakeThreadPool(2);
  const std::vector<Cpu> cpus = EveryCpu(pool);
  for (const ElementwiseOp op : {ElementwiseOp::kAdd, ElementwiseOp::kMul, ElementwiseOp::kRelu}) {
    for (size_t round = 0; round <= 140 * cpus.size(); ++round) {
      const Cpu& cpu = cpus[round % cpus.size()];
      const auto count = static_cast<int64_t>(round / cpus.size());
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
      internal::RunElementwise(cpu, op, &arrays[0][first], b, &out[first], count);
      CAPTURE(op, count, first, cpu.vectors->name, cpu.streaming_bytes);
      REQUIRE(std::ranges::equal(out, expected, same));
    }
  }
}

}  // namespace
}  // namespace gangway::test
