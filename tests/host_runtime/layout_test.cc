// Layouts, and the dense tensors that put one over a buffer.
#include "gangway/layout.h"

#include <limits>

#include "host_runtime/internal/memory/buffer_state.h"
#include "tests/support/checks.h"

namespace gangway::test {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

TEST_CASE("a compact layout is row-major at any rank") {
  CHECK(ToString(Ok(Layout::Compact({2, 3, 4})).strides()) == "[12,4,1]");
  const Layout deep = Ok(Layout::Compact({2, 1, 2, 1, 2, 1, 3}));
  CHECK(ToString(deep.shape()) == "[2,1,2,1,2,1,3]");
  CHECK(ToString(deep.strides()) == "[12,12,6,6,3,3,1]");
  for (const Layout& scalar : {Layout(), Ok(Layout::Compact({}))}) {
    CHECK((scalar.rank() == 0 && scalar.num_elements() == 1 && scalar.end_offset() == 1));
  }
}

TEST_CASE("a layout's extent and traits ignore strides that address nothing") {
  struct Case {
    std::vector<int64_t> shape, strides;
    int64_t begin, end;
    bool compact;
  };
  for (const Case& each : std::vector<Case>{
           {{2, 3}, {3, 1}, 0, 6, true},
           {{2, 3}, {1, 2}, 0, 6, false},
           {{2, 3}, {0, 1}, 0, 3, false},
           {{2, 3}, {-4, 1}, -4, 3, false},
           {{2, 1, 3}, {3, -kHuge, 1}, 0, 6, true},
           {{2, 0}, {kHuge, -7}, 0, 0, true},
       }) {
    CAPTURE(each.shape, each.strides);
    const Layout layout = Ok(Layout::Strided(each.shape, each.strides));
    CHECK(ToString(layout.strides()) == ToString(each.strides));
    CHECK(layout.begin_offset() == each.begin);
    CHECK(layout.end_offset() == each.end);
    CHECK(layout.is_compact() == each.compact);
    CHECK(layout.has_negative_stride() == (each.begin < 0));
  }
}

TEST_CASE("a layout that is malformed or overflows is refused") {
  Fails(Layout::Compact({2, -1}), {"[2,-1]", "negative"});
  Fails(Layout::Compact({1LL << 32, 1LL << 31}), {"64 bits"});
  Fails(Layout::Compact({0, kHuge, 2}), {"64 bits"});
  Fails(Layout::Compact(std::vector<int64_t>(Layout::kMaxRank + 1, 1)), {"rank 255"});
  Fails(Layout::Strided({2, 3}, {1}), {"differ in rank"});
  Fails(Layout::Strided({3}, {kHuge}), {"64 bits"});
  Fails(Layout::Strided({2}, {kHuge}), {"64 bits"});
  Fails(Layout::Strided({2, 2}, {-kHuge, -2}), {"64 bits"});
  CHECK(Ok(Layout::Compact({kHuge})).num_elements() == kHuge);
}

TEST_CASE("a size in bytes that overflows is refused before anything is allocated") {
  Fails(DenseHostTensor::Allocate(DType::kFloat32, {1LL << 61}), {"float32", "64 bits"});
  const Ref<Buffer> buffer = Ok(Buffer::Allocate(64));
  // In bytes, each of these strides wraps round to 0.
  for (const int64_t stride : {1LL << 62, -(1LL << 62)}) {
    Fails(DenseTensor::Create(buffer, DType::kFloat32, Ok(Layout::Strided({2}, {stride}))),
          {"64 bits"});
  }
}

TEST_CASE("a packed tensor rounds its total size up, and must be compact") {
  CHECK(Pattern(DType::kInt4, {3, 3}).size_bytes() == 5);
  CHECK(Pattern(DType::kFloat6E2M3Fn, {5}).size_bytes() == 4);
  CHECK(Pattern(DType::kUInt1, {17}).size_bytes() == 3);
  Fails(DenseTensor::Create(Ok(Buffer::Allocate(8)), DType::kInt4, Ok(Layout::Strided({2}, {2}))),
        {"int4[2]", "packed"});
}

TEST_CASE("a dense tensor exists exactly when all its elements lie in the buffer") {
  const Ref<Buffer> buffer = Ok(Buffer::Allocate(24));
  for (int64_t stride = -4; stride <= 4; ++stride) {
    for (int64_t offset = 0; offset <= 28; ++offset) {
      CAPTURE(stride, offset);
      const int64_t last = offset + 2 * stride * 4;
      const bool fits = std::min(offset, last) >= 0 && std::max(offset, last) + 4 <= 24;
      CHECK(DenseTensor::Create(buffer, DType::kInt32, Ok(Layout::Strided({3}, {stride})), offset)
                .ok() == fits);
    }
  }
  Fails(DenseTensor::Create(buffer, DType::kInt32, Layout(), ~size_t{0}), {"24 bytes"});
  Fails(DenseTensor::Create(nullptr, DType::kInt32, Layout()), {"needs a buffer"});
}

TEST_CASE("values go in and out only with the right count and type") {
  const DenseHostTensor tensor = Host<int32_t>({2}, {1, -2});
  CHECK(Ok(tensor.ToVector<int32_t>()) == std::vector<int32_t>{1, -2});
  Fails(tensor.ToVector<float>(), {"int32", "float32"});
  Fails(DenseHostTensor::FromValues<float>({3}, {1, 2}), {"takes 12 bytes, but 8"});
  CHECK(Ok(Ok(DenseHostTensor::FromValues<bool>({2}, {true, false})).ToVector<bool>()) ==
        std::vector<bool>{true, false});
  CHECK(Ok(Iota({0, 3}).ToVector<float>()).empty());
}

TEST_CASE("read-only and frozen bytes cannot be written directly") {
  Fails(Releases().Lend(Iota({2}), 0, {.read_only = true}).MutableData(),
        {"float32[2] on cpu:0", "read-only"});

  const DenseHostTensor tensor = Iota({2});
  Ref<Buffer> frozen = internal::BufferState::Frozen(tensor.buffer()->allocation());
  CHECK(frozen->read_only());
  Fails(tensor.MutableData(), {"immutable runtime"});
  frozen = nullptr;
  CHECK(Ok(tensor.MutableData()) == tensor.data());
}

TEST_CASE("a host tensor can be in managed memory, but not in device memory") {
  float value = 0;
  const auto in = [&](MemoryKind kind) {
    return DenseHostTensor::Create(Ok(Buffer::Adopt(&value, 4, 0, {Device::Gpu(1), kind})),
                                   DType::kFloat32, Layout());
  };
  Fails(in(MemoryKind::kDevice), {"host cannot address", "gpu:1"});
  CHECK(Ok(in(MemoryKind::kManaged)).device() == Device::Cpu());
}

}  // namespace
}  // namespace gangway::test
