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

TEST_CASE_METHOD(BothFrameworks, "a sparse tensor is not written while TensorFlow holds a part") {
  const TensorHandle parts[] = {Host<int64_t>({1, 2}, {0, 1}),
                                From(GENERATE(Origin::kGangway, Origin::kResult), Iota({2}))};
  const TensorHandle sparse = Op("aten::sparse_coo_tensor.indices_size", {parts[0], parts[1], {2}});
  const int part = GENERATE(0, 1);
  TensorHandle held = Op("tf.Identity", {parts[part]});
  const std::string before = BytesOf(Dense(held));
  Fails(Try("aten::neg_", {Op("aten::detach", {sparse})}), {"aten::neg_", "still holds"});
  Fails(Try("aten::zero_", {Op(part == 0 ? "aten::_indices" : "aten::_values", {sparse})}),
        {"still holds"});
  Fails(Ok(runtime->Get(sparse, "torch")).As<LegacyTensor>()->Borrow(), {"still holds"});
  CHECK(BytesOf(Dense(held)) == before);
  held = {};
  Do("aten::neg_", {sparse});
  CHECK(Get(parts[1]) == Floats{0, -1});
}

TEST_CASE_METHOD(BothFrameworks, "what TensorFlow still holds is borrowed copy-on-write") {
  const TensorHandle x = From(GENERATE(Origin::kGangway, Origin::kResult), Iota({2}));
  TensorHandle held = Op("tf.Identity", {x});
  Ok(runtime->Synchronize());
  const Aten theirs = Borrow(x);
  CHECK(theirs.data() == Dense(held).data());
  Ok(Plain("aten::fill_.Scalar", {theirs, 7}));
  CHECK(ValuesOf(theirs) == Floats{7, 7});
  CHECK(Get(held) == Floats{0, 1});
  CHECK(Get(x) == Floats{0, 1});
  held = {};
  Ok(Plain("aten::neg_", {Borrow(x)}));
  CHECK(Get(x) == Floats{0, -1});
}

TEST_CASE_METHOD(BothFrameworks, "a variable takes either framework's result") {
  const Variable variable(DType::kFloat32);
  CHECK(Assign(variable, Op(GENERATE("tf.Neg", "aten::neg"), {Iota({2})})) == "assign_adopt");
  CHECK(Get(runtime->Read(variable)) == Floats{0, -1});
}

TEST_CASE_METHOD(BothFrameworks, "a reference that either framework holds counts as sharing") {
  const bool by_tensorflow = GENERATE(false, true);
  std::optional<Aten> theirs;
  TensorHandle held;
  const auto hold = [&](const TensorHandle& tensor) {
    if (by_tensorflow) {
      held = Op("tf.Identity", {tensor});
    } else {
      theirs = Borrow(tensor);
    }
  };
  const auto held_values = [&] { return by_tensorflow ? Get(held) : ValuesOf(theirs.value()); };
  const Variable variable(DType::kFloat32);
  TensorHandle value = From(GENERATE(Origin::kGangway, Origin::kResult), Iota({2}));
  hold(value);
  const std::string path = Assign(variable, std::move(value));
  CHECK(path == "assign_allocate");
  const TensorHandle kept[] = {Host({2}, {4, 5}), Host({2}, {8, 9})};
  CHECK(Assign(variable, kept[0]) == "assign_reuse");
  CHECK(held_values() == Floats{0, 1});

  hold(runtime->Read(variable));
  CHECK(Assign(variable, kept[1]) == "assign_allocate");
  CHECK(held_values() == Floats{4, 5});
  CHECK(Get(runtime->Read(variable)) == Floats{8, 9});
}

}  // namespace
}  // namespace gangway::test
