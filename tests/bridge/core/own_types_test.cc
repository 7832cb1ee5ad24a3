// A user's tensor type that exposes its buffers, and shares that decline.
#include <catch2/generators/catch_generators.hpp>

#include "gate.h"

namespace gangway::test {
namespace {

struct Slab {
  static constexpr std::string_view kTypeName = "slab";
  DType dtype() const { return memory.dtype(); }
  Dims shape() const { return memory.shape(); }
  Device device() const { return Device::Cpu(); }
  std::vector<DenseTensor> buffers() const { return {memory}; }

  DenseHostTensor memory;
  bool pinned = false;  // then it cannot be shared
};

struct WithSlabs {
  WithSlabs() {
    Ok(runtime->registry().Add(
        "share_slab", Cost::kShare,
        [this](const Slab& slab, const ConversionContext&) -> absl::StatusOr<DenseHostTensor> {
          if (slab.pinned) return Decline("it is pinned");
          ++shares;
          return slab.memory;
        }));
    Ok(runtime->registry().Add(
        "copy_slab", Cost::kCopy, [](const Slab& slab, const ConversionContext&) {
          return DenseHostTensor::FromValues<float>(slab.shape(), *slab.memory.ToVector<float>());
        }));
  }

  std::atomic<int> shares = 0;
  std::shared_ptr<ManualQueue> queue = std::make_shared<ManualQueue>();
  std::unique_ptr<Runtime> runtime = MakeRuntime({"reference"}, {.work_queue = queue});
};

TEST_CASE_METHOD(WithSlabs, "a type with buffers is written in place, in order, and cached") {
  const Slab slab = {Host({2}, {1, 2})};
  const TensorHandle handle = slab;
  Promise<DenseHostTensor> addend;
  const TensorHandle before = runtime->Execute("ref.Sum", {handle})[0];
  (void)runtime->Execute("ref.AddInPlace", {handle, addend.async()});
  const TensorHandle after = runtime->Execute("ref.Sum", {slab.memory})[0];
  queue->Drain();
  addend.Set(Host({2}, {10, 10}));
  queue->Drain();
  CHECK(Read(*runtime, before) == Floats{3});
  CHECK(Read(*runtime, after) == Floats{23});
  CHECK(Ok(slab.memory.ToVector<float>()) == Floats{11, 12});
  Ok(runtime->ExecuteSync("ref.Sum", {handle}));
  shares = 0;
  Ok(runtime->ExecuteSync("ref.Sum", {handle}));
  CHECK(shares == 0);
  CHECK(runtime->report().bytes_copied == 0);
}

TEST_CASE_METHOD(WithSlabs, "a share declines in favour of a copy, as Explain says that it will") {
  const bool pinned = GENERATE(false, true);
  const AnyTensor slab = Slab{Host({2}, {1, 2}), pinned};
  const std::string plan = Ok(runtime->registry().Explain(slab, "dense_host")).ToString();
  CHECK(plan.find(pinned ? "copy_slab" : "share_slab") != std::string::npos);
  Ok(runtime->registry().Convert(slab, "dense_host"));
  CHECK(CountCopies(runtime->report(), CopyReason::kDeclined) == (pinned ? 1 : 0));
  CHECK(CountCopies(runtime->report()) == (pinned ? 1 : 0));
}

TEST_CASE_METHOD(WithSlabs,
                 "a write is refused if the share declines, and is never lost in a copy") {
  const Slab slab = {Host({2}, {1, 2}), /*pinned=*/true};
  Fails(runtime->ExecuteSync("ref.AddInPlace", {slab, Iota({2})}), {"ref.AddInPlace"});
  Fails(runtime->registry().Convert(slab, "dense_host", {.copy = CopyPolicy::kNever}),
        {"it is pinned"});
  CHECK(Ok(slab.memory.ToVector<float>()) == Floats{1, 2});
}

}  // namespace
}  // namespace gangway::test
