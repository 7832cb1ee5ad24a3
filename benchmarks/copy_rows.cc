// Large copies and a large native add, beside PyTorch's. Both sides read the same memory, which
// PyTorch allocated, and both may use every core.
#include <ATen/DLConvertor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include <cstring>
#include <memory>

#include "rows.h"

namespace gangway::bench {
namespace {

// Given a work queue, a synchronous call shares large work with it.
std::shared_ptr<Runtime> RuntimeWithThreads() {
  return Must(Runtime::Create({.work_queue = MakeThreadPool()}));
}

at::Tensor Random(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return at::randint(1, 256, shape, at::kByte).to(dtype);
}

TensorHandle HandleOf(Runtime& runtime, const at::Tensor& tensor) {
  return Must(runtime.FromDLPack(at::toDLPackVersioned(tensor)));
}

// Checks one whole result, and after that a few elements of each. Those it clears, so that they
// cannot be left over from the last time.
class Checker {
 public:
  explicit Checker(at::Tensor expected) : expected_(std::move(expected)) {}

  void operator()(const void* result) {
    const auto* right = static_cast<const char*>(expected_.const_data_ptr());
    auto* bytes = static_cast<char*>(const_cast<void*>(result));
    if (std::exchange(first_, false)) {
      Expect(std::memcmp(bytes, right, expected_.nbytes()) == 0, "a wrong result");
    }
    const size_t size = expected_.itemsize();
    for (const size_t at : {size_t{0}, expected_.numel() / 3 * size, expected_.nbytes() - size}) {
      Expect(std::memcmp(bytes + at, right + at, size) == 0, "a wrong element");
      std::memset(bytes + at, 0, size);
    }
  }

 private:
  at::Tensor expected_;
  bool first_ = true;
};

// Hands out one tensor's memory again and again.
class SameBlock final : public Allocator {
 public:
  explicit SameBlock(at::Tensor block) : Allocator({}), block_(std::move(block)) {}
  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    if (size > block_.nbytes()) return absl::ResourceExhaustedError("the block is too small");
    return block_.mutable_data_ptr();
  }
  void Deallocate(void* /*data*/, size_t /*size*/, Stream* /*stream*/) noexcept override {}

 private:
  at::Tensor block_;
};

std::function<void()> Materialise(const at::Tensor& view, const Checker& checker,
                                  Ref<Allocator> allocator) {
  const std::shared_ptr<Runtime> runtime = RuntimeWithThreads();
  const CallOptions options = {.copy = CopyPolicy::kAlways, .allocator = std::move(allocator)};
  return [runtime, options, handle = HandleOf(*runtime, view), check = checker]() mutable {
    check(Must(runtime->Get<DenseHostTensor>(handle, options)).data());
  };
}

at::Tensor Compacted(const at::Tensor& view) { return view.clone(at::MemoryFormat::Contiguous); }

// Neither side allocates: each writes the same memory of its own every time.
Row CopyRow(std::string name, at::Tensor (*make_view)()) {
  return {std::move(name), "Tensor::copy_", [make_view]() -> Contest {
            const at::Tensor view = make_view();
            const auto block = [&] { return at::empty(view.sizes(), view.options()).zero_(); };
            Checker check(Compacted(view));
            return {.ours = Materialise(view, check, MakeRef<SameBlock>(block())),
                    .peer = [view, check,
                             to = block()]() mutable { check(to.copy_(view).const_data_ptr()); },
                    .both_have_workers = true};
          }};
}

// Both sides allocate their result.
Contest TransposeAllocating() {
  const at::Tensor view = Random({4096, 4096}).t();
  Checker check(Compacted(view));
  return {.ours = Materialise(view, check, HostAllocator()),
          .peer = [view, check]() mutable { check(view.contiguous().const_data_ptr()); },
          .both_have_workers = true};
}

// Both sides allocate their result.
Contest NativeLarge() {
  const std::shared_ptr<Runtime> runtime = RuntimeWithThreads();
  const at::Tensor a = Random({4 << 20});
  const at::Tensor b = Random({4 << 20});
  const std::vector<Value> args = {HandleOf(*runtime, a), HandleOf(*runtime, b)};
  Checker check(at::add(a, b));
  return {.ours =
              [runtime, args, check]() mutable {
                const Values sum = Must(runtime->ExecuteSync("aten::add.Tensor", args));
                check(Must(runtime->Get<DenseHostTensor>(*sum[0].As<TensorHandle>())).data());
              },
          .peer = [a, b, check]() mutable { check(at::add(a, b).const_data_ptr()); },
          .both_have_workers = true};
}

}  // namespace

std::vector<Row> CopyRows() {
  using at::kByte;
  return {
      {"native_large", "at::add", NativeLarge},
      CopyRow("transpose", [] { return Random({4096, 4096}).t(); }),
      CopyRow("channels_last", [] { return Random({32, 64, 64, 128}).permute({0, 3, 1, 2}); }),
      {"transpose_allocating", "Tensor::contiguous", TransposeAllocating},

      CopyRow("transpose_odd", [] { return Random({4093, 4099}).t(); }),
      CopyRow("transpose_odd_small", [] { return Random({251, 257}).t(); }),
      CopyRow("channels_last_odd", [] { return Random({7, 57, 59, 61}).permute({0, 3, 1, 2}); }),
      CopyRow("to_channels_last", [] { return Random({32, 64, 56, 56}).permute({0, 2, 3, 1}); }),
      CopyRow("channels_last_7x7", [] { return Random({64, 7, 7, 511}).permute({0, 3, 1, 2}); }),

      CopyRow("transpose_uint8", [] { return Random({4096, 4096}, kByte).t(); }),
      CopyRow("transpose_float16", [] { return Random({4096, 4096}, at::kHalf).t(); }),
      CopyRow("transpose_float64", [] { return Random({2048, 2048}, at::kDouble).t(); }),
      CopyRow("transpose_complex128", [] { return Random({2048, 2048}, at::kComplexDouble).t(); }),

      CopyRow("rgb_to_planes_uint8",
              [] { return Random({1080, 1920, 3}, kByte).permute({2, 0, 1}); }),
      CopyRow("planes_to_rgb_uint8",
              [] { return Random({3, 1080, 1920}, kByte).permute({1, 2, 0}); }),
      CopyRow("rgb_to_planes_float32", [] { return Random({1080, 1920, 3}).permute({2, 0, 1}); }),
      CopyRow("planes_to_rgb_float32", [] { return Random({3, 1080, 1920}).permute({1, 2, 0}); }),
      CopyRow("planes_to_rgb_complex128",
              [] { return Random({3, 301, 301}, at::kComplexDouble).permute({1, 2, 0}); }),
      CopyRow("rgb_to_planes_224", [] { return Random({224, 224, 3}).permute({2, 0, 1}); }),
      CopyRow("planes_to_rgb_224", [] { return Random({3, 224, 224}).permute({1, 2, 0}); }),

      CopyRow("every_other_column", [] { return Random({2048, 4096}).slice(1, 0, 4096, 2); }),
      CopyRow("attention_heads", [] { return Random({16, 512, 16, 64}).transpose(1, 2); }),
      CopyRow("flat_4mib", [] { return Random({1024, 1024}); }),
      CopyRow("broadcast_rows", [] { return Random({2048, 1}).expand({2048, 2048}); }),
      CopyRow("transpose_3x3_batch", [] { return Random({100000, 3, 3}).transpose(1, 2); }),
      CopyRow("transpose_3x3_nested",
              [] { return Random({30, 30, 30, 3, 3}).permute({2, 1, 0, 4, 3}); }),
      CopyRow("crop", [] { return Random({4000, 1000}).slice(1, 3, 930); }),
  };
}

}  // namespace gangway::bench
