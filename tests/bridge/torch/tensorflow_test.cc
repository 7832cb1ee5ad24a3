// PyTorch writes tensors, and TensorFlow's never change: what happens where they share memory.
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

// This program links PyTorch, as an embedder does, so TensorFlow loads among its global symbols.
struct BothFrameworks : Torch {
  BothFrameworks() { Ok(runtime->LoadPlugin("tensorflow")); }
};

TEST_CASE_METHOD(BothFrameworks, "no op of either framework writes what TensorFlow owns") {
  const TensorHandle owned = Op("tf.Neg", {Iota({2, 2})});
  const TensorHandle aliases[] = {owned, Op("aten::t", {owned}), Dense(owned),
                                  Op("aten::dropout", {owned, 0.5, false})};
  for (const TensorHandle& alias : aliases) {
    CAPTURE(&alias - aliases);
    CHECK(Dense(alias).data() == Dense(owned).data());
    Fails(Try("aten::zero_", {alias}), {"read-only"});
    Fails(Try("aten::relu_", {alias}), {"read-only"});
    Fails(Try("aten::neg.out", {Iota({9})}, {{"out", alias}}), {"read-only"});
    Fails(Try("tf.InplaceAdd", {alias, Host<int32_t>({1}, {0}), Iota({1, 2})}), {"read-only"});
  }
  CHECK(Get(Op("tf.Neg", {owned})) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(BothFrameworks, "a PyTorch user gets TensorFlow's memory copy-on-write") {
  const TensorHandle owned = Op("tf.Neg", {Iota({3})});
  const Aten theirs = Borrow(owned);
  CHECK(theirs.data() == Dense(owned).data());
  CHECK(ValuesOf(Ok(Plain("aten::sum", {theirs}))[0]) == Floats{-3});
  CHECK(theirs.data() == Dense(owned).data());
  Ok(Plain("aten::add_.Scalar", {theirs, 5}));
  CHECK(ValuesOf(theirs) == Floats{5, 4, 3});
  CHECK(Get(Op("tf.Neg", {owned})) == Floats{0, 1, 2});
  CHECK(Get(Op("aten::neg", {owned})) == Floats{0, 1, 2});
}

TEST_CASE_METHOD(BothFrameworks, "a write leaves the value that TensorFlow still holds") {
  const TensorHandle x = From(GENERATE(Origin::kGangway, Origin::kResult), Iota({4}));
  const TensorHandle tail = Op("aten::slice.Tensor", {x, 0, 2});
  const TensorHandle held = Op("tf.Identity", {x});
  CHECK(Dense(held).data() == Dense(x).data());
  Do(GENERATE("aten::mul_.Tensor", "aten::multiply_.Tensor"), {tail, tail});  // native, fallback
  CHECK(Get(held) == Floats{0, 1, 2, 3});
  CHECK(Get(x) == Floats{0, 1, 4, 9});
  CHECK(Get(Op("tf.Identity", {x})) == Floats{0, 1, 4, 9});
  CHECK(Copies() == 1);
  CHECK(Copies(CopyReason::kStillHeld) == 1);
}

TEST_CASE_METHOD(BothFrameworks, "a write copies nothing once TensorFlow has let go") {
  const TensorHandle x = From(GENERATE(Origin::kGangway, Origin::kResult), Iota({2}));
  const TensorHandle negated = Op("tf.Neg", {x});
  Do("aten::sub_.Tensor", {x, negated});
  CHECK(Get(Op("tf.Neg", {x})) == Floats{0, -2});
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(BothFrameworks,
                 "memory that both TensorFlow and a PyTorch user hold is not written") {
  const Aten theirs = Aten::CopyOf(Iota({2}));
  const TensorHandle x = Adopt(theirs);
  TensorHandle held = Op("tf.Identity", {x});
  Fails(Try("aten::neg_", {x}), {"aten::neg_", "still holds"});
  CHECK(Get(held) == Floats{0, 1});
  CHECK(ValuesOf(theirs) == Floats{0, 1});
  held = {};
  Do("aten::neg_", {x});
  CHECK(ValuesOf(theirs) == Floats{0, -1});
}

TEST_CASE_METHOD(BothFrameworks, "TensorFlow's in-place op writes a PyTorch tensor") {
  const TensorHandle x = From(EachOrigin(), Iota({2, 2}));
  const TensorHandle transposed = Op("aten::t", {x});
  const TensorHandle row = Host<int32_t>({1}, {0});
  Do("tf.InplaceAdd", {x, row, Host({1, 2}, {10, 10})});
  Do("tf.InplaceAdd", {transposed, row, Host({1, 2}, {100, 100})});
  CHECK(Get(Op("aten::clone", {x})) == Floats{110, 11, 102, 3});
}

TEST_CASE_METHOD(BothFrameworks, "a lazy, strided tensor reaches TensorFlow as planned") {
  const AnyTensor lazy = Ok(Op("aten::_neg_view", {Op("aten::t", {Iota({2, 2})})}).Await());
  CHECK(Ok(runtime->registry().Explain(lazy, "tensorflow")).copies() == 1);
  CHECK(Get(Op("tf.Neg", {lazy})) == Floats{0, 2, 1, 3});
  CHECK(Copies() == 1);
  CHECK(Copies(CopyReason::kLazy) == 1);
}

}  // namespace
}  // namespace gangway::test
