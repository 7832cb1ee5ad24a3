// Gangway beside hand-written glue for PyTorch, and beside PyTorch itself.
#include <ATen/DLConvertor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/add.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <array>
#include <future>
#include <memory>

#include "rows.h"
#include "small_work.h"

namespace gangway::bench {
namespace {

struct TorchBench {
  explicit TorchBench(bool builtin_kernels = false)
      : runtime(Must(Runtime::Create({.builtin_kernels = builtin_kernels}))) {
    Must(runtime->LoadPlugin("torch"));
    ExpectShared(*runtime, "torch");
  }

  std::unique_ptr<Runtime> runtime;
  DenseHostTensor one = Small(1);
  DenseHostTensor two = Small(2);
};

float FirstOf(const at::Tensor& tensor) { return *tensor.const_data_ptr<float>(); }

void Import(const DenseHostTensor& tensor) {
  DLManagedTensor managed = Describe(tensor);
  Expect(at::fromDLPack(&managed).defined(), "it did not cross");
}

// The glue: imports both, adds them, exports the sum, and gives its first element.
float AddByGlue(const DenseHostTensor& a, const DenseHostTensor& b) {
  DLManagedTensor inputs[] = {Describe(a), Describe(b)};
  DLManagedTensor* sum =
      at::toDLPack(at::add(at::fromDLPack(&inputs[0]), at::fromDLPack(&inputs[1])));
  const float first = *static_cast<const float*>(sum->dl_tensor.data);
  sum->deleter(sum);
  return first;
}

Contest ShareToTorch() {
  const auto bench = std::make_shared<TorchBench>();
  return {[=] { Share(*bench->runtime, bench->one, "torch"); }, [=] { Import(bench->one); }};
}

// The handle is made, remembers the share, and is dropped.
Contest ShareHandleToTorch() {
  const auto bench = std::make_shared<TorchBench>();
  return {[=] { Share(*bench->runtime, TensorHandle(bench->one), "torch"); },
          [=] { Import(bench->one); }};
}

// The share goes as far as an at::Tensor that PyTorch's users may keep and write.
Contest BorrowFromTorch() {
  const auto bench = std::make_shared<TorchBench>();
  return {[=] {
            const AnyTensor shared = Must(bench->runtime->Get(bench->one, "torch"));
            const void* handle = Must(shared.As<LegacyTensor>()->Borrow());
            Expect(static_cast<const at::Tensor*>(handle)->defined(), "it did not cross");
          },
          [=] { Import(bench->one); }};
}

Contest ShareAgain() {
  const auto bench = std::make_shared<TorchBench>();
  return {[bench, kept = TensorHandle(bench->one)] { Share(*bench->runtime, kept, "torch"); },
          [=] { Import(bench->one); }};
}

Contest FallBackToTorch() {
  const auto bench = std::make_shared<TorchBench>();
  // Both inputs get new handles, so that they cross each time, as they do in the glue.
  return {[=] { ExpectSum(*bench->runtime, "aten::add.Tensor", {bench->one, bench->two}, 3); },
          [=] { Expect(AddByGlue(bench->one, bench->two) == 3, "a wrong sum"); }};
}

Contest FallBackAgainToTorch() {
  const auto bench = std::make_shared<TorchBench>();
  const std::array<Value, 2> kept = {bench->one, bench->two};
  return {[=] { ExpectSum(*bench->runtime, "aten::add.Tensor", kept, 3); },
          [=] { Expect(AddByGlue(bench->one, bench->two) == 3, "a wrong sum"); }};
}

// An embedder's tensor, as small as one can be.
struct OwnTensor {
  static constexpr std::string_view kTypeName = "own";
  DType dtype() const { return DType::kFloat32; }
  Dims shape() const { return {&size, 1}; }
  Device device() const { return Device::Cpu(); }

  std::shared_ptr<float> data;
  int64_t size;
};

absl::StatusOr<DenseHostTensor> OwnToHost(const OwnTensor& tensor,
                                          const ConversionContext& /*context*/) {
  const absl::StatusOr<Ref<Buffer>> buffer =
      Buffer::Adopt(tensor.data.get(), tensor.size * sizeof(float), tensor.data);
  if (!buffer.ok()) return buffer.status();
  return DenseHostTensor::Create(*buffer, tensor.dtype(), *Layout::Compact(tensor.shape()));
}

OwnTensor HostToOwn(const DenseHostTensor& tensor, const ConversionContext& /*context*/) {
  auto* data = static_cast<float*>(const_cast<void*>(tensor.data()));
  return {{data, [buffer = tensor.buffer()](float* /*data*/) {}}, tensor.num_elements()};
}

// The glue is fallback_torch's, which has no type of the user's to make.
Contest FallBackOnOwnType() {
  const auto bench = std::make_shared<TorchBench>();
  Registry& registry = bench->runtime->registry();
  Must(registry.Add("own_to_host", Cost::kShare, OwnToHost));
  Must(registry.Add("host_to_own", Cost::kShare, HostToOwn));
  const OwnTensor one = Must(bench->runtime->Get<OwnTensor>(bench->one));
  const OwnTensor two = Must(bench->runtime->Get<OwnTensor>(bench->two));
  return {[=] {
            const auto sum = bench->runtime->ExecuteSync("aten::add.Tensor", {one, two});
            Must(sum.status());
            const auto own = bench->runtime->Get<OwnTensor>(*sum->front().As<TensorHandle>());
            Must(own.status());
            Expect(*own->data == 3, "a wrong sum");
          },
          [=] { Expect(AddByGlue(bench->one, bench->two) == 3, "a wrong sum"); }};
}

Contest ChainInTorch() {
  const auto bench = std::make_shared<TorchBench>();
  return {[=] { Chain(*bench->runtime, "aten::add.Tensor", bench->one, kChainLength); },
          [one = at::ones({16})] {
            at::Tensor sum = one;
            for (int i = 0; i < kChainLength; ++i) sum = at::add(sum, one);
            Expect(FirstOf(sum) == kChainLength + 1, "a wrong sum");
          }};
}

// The plugin runs ops below autograd. So can a peer whose tensors never need gradients.
template <Contest (*make)()>
Contest BelowAutograd() {
  Contest contest = make();
  contest.peer = [peer = std::move(contest.peer)] {
    const at::AutoDispatchBelowAutograd below;
    peer();
  };
  return contest;
}

Contest NativeSmall() {
  const auto bench = std::make_shared<TorchBench>(/*builtin_kernels=*/true);
  const std::array<Value, 2> args = {bench->one, bench->two};
  return {[=] { ExpectSum(*bench->runtime, "aten::add.Tensor", args, 3); },
          [one = at::ones({16}), two = at::ones({16}) * 2] {
            Expect(FirstOf(at::add(one, two)) == 3, "a wrong sum");
          }};
}

// What a user would write for the built-in add, with the checks that that makes.
absl::StatusOr<Values> OwnAdd(KernelCall& call) {
  if (call.args().size() != 2 || !call.attrs().empty()) return Decline();
  const absl::StatusOr<DenseTensor> a = call.Dense(call.args()[0]);
  const absl::StatusOr<DenseTensor> b = call.Dense(call.args()[1]);
  if (!a.ok() || !b.ok() || a->dtype() != DType::kFloat32 || b->dtype() != DType::kFloat32 ||
      a->shape() != b->shape() || !a->layout().is_compact() || !b->layout().is_compact()) {
    return Decline();
  }
  absl::StatusOr<DenseTensor> sum = call.context().Allocate(a->dtype(), a->shape());
  if (!sum.ok()) return sum.status();
  const auto* first = static_cast<const float*>(a->data());
  std::transform(first, first + a->num_elements(), static_cast<const float*>(b->data()),
                 static_cast<float*>(const_cast<void*>(sum->data())), std::plus());
  absl::StatusOr<Values> results(absl::in_place);
  results->emplace_back(*DenseHostTensor::From(*std::move(sum)));
  return results;
}

Contest OwnKernel() {
  const auto bench = std::make_shared<TorchBench>(/*builtin_kernels=*/true);
  Must(bench->runtime->AddKernel("my.Add", OwnAdd));
  const std::array<Value, 2> args = {bench->one, bench->two};
  return {[=] { ExpectSum(*bench->runtime, "my.Add", args, 3); },
          [=] { ExpectSum(*bench->runtime, "aten::add.Tensor", args, 3); }};
}

// Each thread shares a tensor of its own, through one runtime.
Contest TwoThreads() {
  constexpr int kShares = 50'000;
  const auto bench = std::make_shared<TorchBench>();
  const auto work = [bench] {
    const DenseHostTensor own = Small(1);
    for (int i = 0; i < kShares; ++i) Share(*bench->runtime, own, "torch");
  };
  return {[=] {
            std::future<void> other = std::async(std::launch::async, work);
            work();
            other.get();
          },
          work, kShares, kShares};
}

}  // namespace

std::vector<Row> TorchRows() {
  return {
      {"share_to_torch", "at::fromDLPack", ShareToTorch},
      {"share_new_handle", "at::fromDLPack", ShareHandleToTorch},
      {"share_and_borrow", "at::fromDLPack", BorrowFromTorch},
      {"share_again", "at::fromDLPack", ShareAgain},
      {"fallback_torch", "DLPack glue", FallBackToTorch},
      {"fallback_torch_again", "DLPack glue", FallBackAgainToTorch},
      {"fallback_own_type", "DLPack glue", FallBackOnOwnType},
      {"chain_torch", "the bare at::add loop", ChainInTorch},
      {"fallback_torch_below_autograd", "DLPack glue, below autograd",
       BelowAutograd<FallBackToTorch>},
      {"chain_torch_below_autograd", "the at::add loop, below autograd",
       BelowAutograd<ChainInTorch>},
      {"native_small", "at::add", NativeSmall},
      {"own_kernel", "the built-in add", OwnKernel},
      {"two_threads", "one thread", TwoThreads},
  };
}

}  // namespace gangway::bench
