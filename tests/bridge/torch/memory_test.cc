// Memory between Gangway and PyTorch's own users: what is shared, and what keeps it valid.
#include <sys/mman.h>

#include <cstring>
#include <latch>

#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

TEST_CASE_METHOD(Torch, "an embedder's tensor is adopted and comes back as itself") {
  const Aten base = Aten::CopyOf(Iota({4, 3}));
  const Aten column = Ok(Plain("aten::select.int", {base, 1, 2}))[0];
  const size_t users = column.use_count();
  {
    const TensorHandle adopted = Adopt(column);
    const DenseHostTensor dense = Dense(adopted);
    CHECK(dense.data() == column.data());
    CHECK(ToInts(dense.strides()) == Ints{3});
    CHECK(ValuesOf(dense) == Floats{2, 5, 8, 11});
    Ok(Plain("aten::unsqueeze_", {Borrow(adopted), 0}));
    CHECK(ToInts(column.shape()) == Ints{1, 4});
  }
  CHECK(column.use_count() == users);
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "the manual's round trip runs an op on an embedder's tensor") {
  CHECK(ValuesOf(CumulativeSum(*runtime, Aten::CopyOf(Iota({4})))) == Floats{0, 1, 3, 6});
}

TEST_CASE_METHOD(Torch, "a strided tensor reaches PyTorch as it is, with its storage offset") {
  const DenseHostTensor base = Iota({4, 3});
  const DenseHostTensor view = Ok(Permute(Ok(Slice(base, 0, 1, 2, 2)), {1, 0}));
  const Aten theirs = Borrow(view);
  CHECK(theirs.data() == view.data());
  CHECK(ToInts(theirs.strides()) == Ints{1, 6});
  CHECK(theirs.storage_offset() == 3);
  CHECK(Get(Op("aten::as_strided", {view, {2}, {1}, 0})) == Floats{0, 1});
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "a round trip through a dense tensor keeps the storage offset") {
  const TensorHandle tail = Op("aten::slice.Tensor", {From(EachOrigin(), Iota({6})), 0, 4});
  CHECK(Get(Op("aten::as_strided", {Dense(tail), {2}, {1}, 1})) == Floats{1, 2});
}

TEST_CASE_METHOD(Torch, "negative strides are copied once, however often they cross") {
  const TensorHandle reversed = Slice(Iota({3}), 0, 2, 3, -1);
  CHECK(Get(Op("aten::cumsum", {reversed, 0})) == Floats{2, 3, 3});
  CHECK(Get(Op("aten::cumprod", {reversed, 0})) == Floats{2, 2, 0});
  CHECK(Copies() == 1);
  CHECK(Copies(CopyReason::kNegativeStrides) == 1);
}

TEST_CASE_METHOD(Torch, "a lazy conjugate or negation is resolved before its bytes leave") {
  using Complexes = std::vector<std::complex<float>>;
  const TensorHandle z = From(EachOrigin(), Host<std::complex<float>>({2}, {{1, 2}, {3, 4}}));
  const TensorHandle conjugate = Op("aten::conj", {z});
  const TensorHandle imaginary = Op("aten::imag", {conjugate});
  CHECK(Get(Op("aten::cumsum", {imaginary, 0})) == Floats{-2, -6});
  CHECK(Copies() == 0);
  Fails(runtime->Get<DenseHostTensor>(imaginary, {.copy = CopyPolicy::kNever}), {"lazy"});

  CHECK(Read<std::complex<float>>(*runtime, conjugate) == Complexes{{1, -2}, {3, -4}});
  CHECK(Get(imaginary) == Floats{-2, -4});
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(imaginary));
  CHECK(Get(Ok(runtime->FromDLPack(exported))) == Floats{-2, -4});
  CHECK(Copies() == Copies(CopyReason::kLazy));

  Do("aten::mul_.Scalar", {z, 2});
  CHECK(Get(imaginary) == Floats{-4, -8});
  Do("aten::fill_.Scalar", {Op("aten::atleast_2d", {imaginary}), 1});
  CHECK(Read<std::complex<float>>(*runtime, z) == Complexes{{2, -1}, {6, -1}});
}

TEST_CASE_METHOD(Torch, "an embedder's lazy tensor is exported with the right sign") {
  const Aten z = Aten::CopyOf(Host<std::complex<float>>({2}, {{1, 2}, {3, 4}}));
  const TensorHandle imaginary =
      Adopt(Ok(Plain("aten::imag", {Ok(Plain("aten::conj", {z}))[0]}))[0]);
  CHECK(Get(Ok(runtime->FromDLPack(Ok(runtime->ToDLPack(imaginary))))) == Floats{-2, -4});
  Ok(Plain("aten::neg_", {z}));
  CHECK(Get(imaginary) == Floats{2, 4});
}

TEST_CASE_METHOD(Torch, "a resolved tensor is compact, as the planner expects") {
  const AnyTensor lazy = Ok(Op("aten::_neg_view", {Op("aten::t", {Iota({2, 3})})}).Await());
  CHECK(Ok(runtime->registry().Explain(lazy, kTypeOf<DenseHostTensor>)).copies() == 1);
  const DenseHostTensor resolved = Dense(lazy);
  CHECK(resolved.layout().is_compact());
  CHECK(ValuesOf(resolved) == Floats{0, -3, -1, -4, -2, -5});
  CHECK(Copies() == 1);
}

TEST_CASE_METHOD(Torch, "memory that was shared out stays valid when PyTorch's user resizes it") {
  constexpr int64_t kSize = 1 << 16;  // large enough that freeing it would unmap it
  const Aten theirs = Aten::CopyOf(Iota({kSize}));
  const TensorHandle adopted = Adopt(theirs);
  const DenseHostTensor shared = Dense(adopted);
  Ok(Plain("aten::resize_", {theirs, {8 * kSize}}));
  Ok(Plain("aten::fill_.Scalar", {theirs, -1}));
  CHECK(shared.data() != theirs.data());
  CHECK(ValuesOf(shared) == ValuesOf(Iota({kSize})));
  CHECK(Dense(adopted).data() == theirs.data());
  CHECK(Get(adopted) == Floats(8 * kSize, -1));
}

TEST_CASE_METHOD(Torch, "an export stays valid when an op resizes its tensor") {
  constexpr int64_t kSize = 1 << 16;
  const TensorHandle x = From(EachOrigin(), Iota({kSize}));
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(x));
  Do("aten::resize_", {x, {8 * kSize}});
  Do("aten::fill_.Scalar", {x, -1});
  CHECK(Get(x) == Floats(8 * kSize, -1));
  CHECK(Get(Ok(runtime->FromDLPack(exported))) == ValuesOf(Iota({kSize})));
}

TEST_CASE_METHOD(Torch, "a PyTorch user can grow a tensor over Gangway's memory") {
  const Releases releases;
  {
    const Aten theirs = Borrow(releases.Lend(Iota({2})));
    CHECK(releases.count() == 0);
    Ok(Plain("aten::resize_", {theirs, {1000}}));
    CHECK(theirs.storage_bytes() >= 4000);
    CHECK(ValuesOf(theirs)[1] == 1);
  }
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(Torch, "a resize that fails leaves a shape that fits the memory") {
  const Aten theirs = Aten::CopyOf(Iota({2}));
  Fails(Try("aten::resize_", {Adopt(theirs), {int64_t{1} << 58}}), {"aten::resize_", "allocate"});
  CHECK(ValuesOf(theirs) == Floats{0, 1});
}

// As a deleter does that needs Python's lock.
TEST_CASE("ops go on while a worker is blocked in a PyTorch tensor's deleter") {
  std::latch entered(1);
  std::latch may_return(1);
  const Torch torch({.work_queue = MakeThreadPool(2)});
  Promise<AnyTensor> promise;
  TensorHandle result;
  {
    const DenseHostTensor memory = Iota({2});
    const std::shared_ptr<void> owner(nullptr, [&, memory](void*) {
      entered.count_down();
      may_return.wait();
    });
    const auto blocking = DenseHostTensor::Create(
        Ok(Buffer::Adopt(const_cast<void*>(memory.data()), memory.size_bytes(), owner)),
        memory.dtype(), memory.layout());
    result = torch.Op("aten::sub.Tensor", {torch.Adopt(torch.Borrow(blocking)), promise.async()});
  }
  promise.Set(Host({2}, {5, 5}));
  entered.wait();
  const TensorHandle other = torch.Adopt(Aten::CopyOf(Iota({2})));
  torch.Do("aten::neg_", {other});
  CHECK(torch.Get(other) == Floats{0, -1});
  may_return.count_down();
  CHECK(torch.Get(result) == Floats{-5, -4});
}

// float32 0 to 15 in a page that faults when it is written.
DenseHostTensor WriteProtected() {
  constexpr size_t kBytes = 64;
  void* page = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(page != MAP_FAILED);
  Iota({16}).CopyTo(page);
  REQUIRE(mprotect(page, kBytes, PROT_READ) == 0);
  const std::shared_ptr<void> owner(page, [](void* mapped) { munmap(mapped, kBytes); });
  return Ok(DenseHostTensor::Create(Ok(Buffer::Adopt(page, kBytes, owner, {.read_only = true})),
                                    DType::kFloat32, Ok(Layout::Compact({4, 4}))));
}

TEST_CASE_METHOD(Torch, "read-only memory is read in place, and no op writes it") {
  const DenseHostTensor constant = WriteProtected();
  const TensorHandle x = constant;
  CHECK(Get(Op("aten::sum", {Op("aten::mm", {x, x})})) == Floats{3920});
  const TensorHandle aliases[] = {
      x,
      runtime->Convert(x, "torch"),
      Op("aten::t", {x}),
      Op("aten::dropout", {x, 0.5, false}),
      Op("aten::einsum", {"ij->ji", {x}}),
      Op("aten::set_.source_Tensor", {Iota({1}), x}),
  };
  for (const TensorHandle& alias : aliases) {
    CAPTURE(&alias - aliases);
    const TensorHandle other = Iota({4, 4});
    Fails(Try("aten::zero_", {alias}), {"aten::zero_", "read-only"});
    Fails(Try("aten::relu_", {alias}), {"aten::relu_", "read-only"});
    Fails(Try("aten::neg.out", {other}, {{"out", alias}}), {"read-only"});
    Fails(Try("aten::_foreach_zero_", {{other, alias}}), {"read-only"});
    CHECK(Dense(alias).data() == constant.data());
    CHECK(Dense(alias).read_only());
  }
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "a PyTorch user gets read-only memory copy-on-write") {
  const DenseHostTensor constant = WriteProtected();
  const TensorHandle x = constant;
  const Floats before = ValuesOf(constant);
  Do("aten::sum", {x});
  const Results twins = runtime->Execute("aten::broadcast_tensors", {{x, x}});
  for (const TensorHandle& alias : {x, twins[0], Op("aten::dropout", {x, 0.5, false}),
                                    Op("aten::set_.source_Tensor", {Iota({1}), x})}) {
    const Aten theirs = Borrow(alias);
    CHECK(theirs.data() == constant.data());
    Ok(Plain("aten::fill_.Scalar", {theirs, 7}));
    CHECK(ValuesOf(theirs) == Floats(16, 7));
    CHECK(Get(Op("aten::clone", {x})) == before);
    CHECK(Get(Op("aten::clone", {twins[1]})) == before);
  }
}

TEST_CASE_METHOD(Torch, "what a PyTorch user does to a tensor shows in later ops") {
  const TensorHandle x = From(EachOrigin(), Iota({2, 3}));
  const TensorHandle ours = runtime->Convert(x, "torch");
  const TensorHandle reversed = Slice(Dense(x), 1, 2, 3, -1);
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{2, 1, 0, 5, 4, 3});
  const Aten theirs = Borrow(ours);
  for (const float sign : {-1.0F, 1.0F}) {
    Ok(Plain("aten::neg_", {theirs}));
    CHECK(Get(Op("aten::sum", {x})) == Floats{15 * sign});
    CHECK(Get(Op("aten::sum", {reversed})) == Floats{15 * sign});
  }
  Ok(Plain("aten::t_", {theirs}));
  CHECK(Get(Op("aten::relu", {ours})) == Floats{0, 3, 1, 4, 2, 5});
  Ok(Plain("aten::set_.source_Tensor", {theirs, Aten::CopyOf(Host({1}, {9}))}));
  CHECK(Get(ours) == Floats{9});
}

TEST_CASE_METHOD(Torch, "a PyTorch user's change of shape does not reach a dense tensor's ops") {
  const TensorHandle x = Iota({2, 3});
  Do("aten::sum", {x});
  Ok(Plain("aten::t_", {Borrow(x)}));
  CHECK(ShapeOf(Op("aten::neg", {x})) == Ints{2, 3});
}

TEST_CASE_METHOD(Torch, "memory with an owner outside is never served from a cached copy") {
  const DenseHostTensor foreign = Releases().Lend(Iota({2}), /*misalignment=*/1);
  const TensorHandle x = foreign;
  CHECK(Get(Op("aten::sum", {x})) == Floats{1});
  const float nine = 9;
  std::memcpy(const_cast<void*>(foreign.data()), &nine, sizeof(nine));
  CHECK(Get(Op("aten::sum", {x})) == Floats{10});
  CHECK(Copies(CopyReason::kMisaligned) == 2);
}

}  // namespace
}  // namespace gangway::test
