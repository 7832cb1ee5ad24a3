// Gangway beside hand-written glue for PyTorch, and beside PyTorch itself.
#include <ATen/DLConvertor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/add.h>
#include <ATen/ops/ones.h>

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
      {"chain_torch", "the bare at::add loop", ChainInTorch},
      {"fallback_torch_below_autograd", "DLPack glue, below autograd",
       BelowAutograd<FallBackToTorch>},
      {"chain_torch_below_autograd", "the at::add loop, below autograd",
       BelowAutograd<ChainInTorch>},
      {"native_small", "at::add", NativeSmall},
      {"two_threads", "one thread", TwoThreads},
  };
}

}  // namespace gangway::bench
