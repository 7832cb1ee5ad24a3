// Ops that write their arguments, and results that alias them.
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

// Runs its test once for each origin of the tensors that Make gives.
struct Mutation : Torch {
  TensorHandle Make(const DenseHostTensor& values) const { return From(origin, values); }

  const Origin origin = EachOrigin();
};

TEST_CASE_METHOD(Mutation, "an in-place op writes the caller's memory, and returns an alias") {
  const TensorHandle x = Make(Iota({3}));
  const DenseHostTensor memory = Dense(x);
  const TensorHandle result = Op("aten::neg_", {x});
  Do("aten::sub_.Scalar", {result, 1});
  CHECK(ValuesOf(memory) == Floats{-1, -2, -3});
  CHECK(Dense(x).data() == memory.data());
  CHECK(Dense(result).data() == memory.data());
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Mutation, "each member of a list is written, also one that is in it twice") {
  const TensorHandle a = Make(Iota({2}));
  const TensorHandle b = Iota({3});
  const TensorHandle reversed = Slice(Iota({2}), 0, 1, 2, -1);
  Do("aten::_foreach_add_.Scalar", {{a, b, reversed, a, reversed}, 10});
  CHECK(Get(a) == Floats{20, 21});
  CHECK(Get(b) == Floats{10, 11, 12});
  CHECK(Get(reversed) == Floats{21, 20});
}

TEST_CASE_METHOD(Mutation, "out= is written, and resized if it has to be") {
  const Ints shape = GENERATE(Ints{2, 3}, Ints{0});
  const TensorHandle values = Make(Iota(shape));
  const TensorHandle indices = Make(Pattern(DType::kInt64, shape));
  Do("aten::sort.values", {Iota({2, 3}), 1, true}, {{"values", values}, {"indices", indices}});
  CHECK(ShapeOf(values) == Ints{2, 3});
  CHECK(Get(values) == Floats{2, 1, 0, 5, 4, 3});
  CHECK(Read<int64_t>(*runtime, indices) == Ints{2, 1, 0, 2, 1, 0});
  Do("aten::neg.out", {values}, {{"out", values}});
  CHECK(Get(Op("aten::sum", {values})) == Floats{-15});
}

TEST_CASE_METHOD(Mutation, "a change of size or strides reaches the caller's handle alone") {
  struct Change {
    const char* op;
    std::vector<Value> args;
    Ints shape;
    Floats values;
  };
  const Change changes[] = {
      {"aten::transpose_", {0, 2}, {3, 1, 2}, {0, 3, 1, 4, 2, 5}},
      {"aten::squeeze_", {}, {2, 3}, {0, 1, 2, 3, 4, 5}},
      {"aten::unsqueeze_", {0}, {1, 2, 1, 3}, {0, 1, 2, 3, 4, 5}},
      {"aten::as_strided_", {{2}, {2}, 1}, {2}, {1, 3}},
      {"aten::resize_", {{2, 2}}, {2, 2}, {0, 1, 2, 3}},
      {"aten::set_", {}, {0}, {}},
      {"aten::set_.source_Tensor", {Host({2}, {8, 9})}, {2}, {8, 9}},
  };
  for (const Change& change : changes) {
    CAPTURE(change.op);
    const TensorHandle x = Make(Iota({2, 1, 3}));
    std::vector<TensorHandle> others = {Op("aten::alias", {x}), Op("aten::contiguous", {x}),
                                        runtime->Convert(x, kTypeOf<DenseHostTensor>)};
    // An adopted tensor converts to itself.
    if (origin != Origin::kAdopted) others.push_back(runtime->Convert(x, "torch"));
    std::vector<Value> args = change.args;
    args.insert(args.begin(), x);
    const TensorHandle result = Op(change.op, args);
    for (const TensorHandle& changed : {x, result, Op("aten::clone", {x}), Op("aten::relu", {x})}) {
      CHECK(ShapeOf(changed) == change.shape);
      CHECK(Get(changed) == change.values);
    }
    for (const TensorHandle& other : others) {
      CAPTURE(&other - others.data());
      CHECK(ShapeOf(other) == Ints{2, 1, 3});
      CHECK(ShapeOf(Op("aten::neg", {other})) == Ints{2, 1, 3});
      CHECK(Get(other) == Floats{0, 1, 2, 3, 4, 5});
    }
  }
}

TEST_CASE_METHOD(Torch, "an op's change of shape reaches the tensor that was adopted") {
  const Aten theirs = Aten::CopyOf(Iota({2, 3}));
  const TensorHandle x = Adopt(theirs);
  Do("aten::t_", {x});
  CHECK(ValuesOf(theirs) == Floats{0, 3, 1, 4, 2, 5});
  Do("aten::resize_", {x, {0}});
  Do("aten::neg.out", {Iota({100})}, {{"out", x}});
  CHECK(ToInts(theirs.shape()) == Ints{100});
  CHECK(ValuesOf(theirs) == Get(x));
}

TEST_CASE_METHOD(Mutation, "views follow their base to the memory that a resize gives it") {
  const TensorHandle x = Make(Iota({4}));
  const std::string_view outsider = GENERATE("nobody", "borrower", "consumer");
  if (outsider == "borrower") Borrow(x);
  if (outsider == "consumer") Ok(runtime->FromDLPack(Ok(runtime->ToDLPack(x))));
  const TensorHandle tail = Op("aten::slice.Tensor", {x, 0, 2});
  const TensorHandle head = Slice(Dense(x), 0, 0, 2);
  Do("aten::sum", {tail});
  Do("aten::resize_", {x, {1000}});
  CHECK(Get(tail) == Floats{2, 3});
  Do("aten::fill_.Scalar", {x, 1});
  CHECK(Get(tail) == Floats{1, 1});
  CHECK(Get(head) == Floats{1, 1});
  Do("aten::add_.Tensor", {tail, tail});
  Do("aten::sub_.Scalar", {tail, 7});
  CHECK(Get(Op("aten::slice.Tensor", {x, 0, 1, 5})) == Floats{1, -5, -5, 1});
}

TEST_CASE_METHOD(Torch, "a lazy view that a resize leaves behind is an error") {
  const TensorHandle x = Iota({2});
  const TensorHandle negated = Op("aten::_neg_view", {x});
  Do("aten::resize_", {x, {1000}});
  Fails(Try("aten::clone", {negated}), {"lazy view", "Take the view again"});
}

TEST_CASE_METHOD(Mutation, "after set_, a tensor aliases its source and no longer its old memory") {
  const TensorHandle x = Make(Iota({2}));
  const TensorHandle old = Op("aten::alias", {x});
  const TensorHandle source = From(GENERATE(Origin::kGangway, Origin::kResult), Iota({3}));
  Do("aten::set_.source_Tensor", {x, source});
  Do("aten::add_.Tensor", {x, x});
  CHECK(Get(source) == Floats{0, 2, 4});
  Do("aten::neg_", {source});
  CHECK(Get(x) == Floats{0, -2, -4});
  CHECK(Get(old) == Floats{0, 1});
}

TEST_CASE_METHOD(Torch, "a write to an argument that had to be copied is copied back") {
  const DenseHostTensor base = Iota({5});
  const TensorHandle reversed = Slice(base, 0, 4, 3, -2);
  const TensorHandle result = Op("aten::cumsum_", {reversed, 0});
  CHECK(Get(reversed) == Floats{4, 6, 6});
  CHECK(ValuesOf(base) == Floats{6, 1, 6, 3, 4});
  CHECK(Copies(CopyReason::kNegativeStrides) == 1);
  CHECK(Copies(CopyReason::kWriteBack) == 1);
  Do("aten::neg_", {result});
  CHECK(ValuesOf(base) == Floats{-6, 1, -6, 3, -4});

  const DenseHostTensor misaligned = Releases().Lend(Iota({2}), /*misalignment=*/1);
  Do("aten::neg.out", {Host({2}, {5, 6})}, {{"out", misaligned}});
  CHECK(ValuesOf(misaligned) == Floats{-5, -6});
  Fails(runtime->Execute("aten::neg_", {misaligned}, {}, {.copy = CopyPolicy::kNever}).Await(),
        {"misaligned"});
  CHECK(ValuesOf(misaligned) == Floats{-5, -6});
}

TEST_CASE_METHOD(Torch, "an op cannot change the layout of an argument that had to be copied") {
  const DenseHostTensor base = Iota({2, 2});
  const TensorHandle reversed = Slice(base, 1, 1, 2, -1);
  const auto [op, args] = GENERATE_COPY(table<const char*, std::vector<Value>>({
      {"aten::t_", {reversed}},
      {"aten::as_strided_", {reversed, {2, 2}, {0, 0}}},
      {"aten::resize_", {reversed, {100}}},
  }));
  Fails(Try(op, args), {op, "has to be copied"});
  CHECK(Get(reversed) == Floats{1, 0, 3, 2});
  CHECK(ValuesOf(base) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(Mutation, "the writes that schemas hide are ordered, shown and guarded") {
  const std::string op = GENERATE("aten::native_batch_norm", "aten::batch_norm");
  const auto normalise = [&](const TensorHandle& mean, const TensorHandle& variance, bool train) {
    std::vector<Value> args = {Iota({2, 2}), {}, {}, mean, variance, train, 0.5, 1e-5};
    if (op == "aten::batch_norm") args.emplace_back(false);
    return Try(op, args);
  };
  const TensorHandle mean = Make(Host({2}, {0, 0}));
  const TensorHandle variance = Slice(Host({2}, {4, 0}), 0, 1, 2, -1);
  Ok(normalise(mean, variance, true));
  CHECK(Get(mean) == Floats{0.5, 1});
  CHECK(Get(variance) == Floats{1, 3});

  const TensorHandle constant = Releases().Lend(Iota({2}), 0, {.read_only = true});
  Ok(normalise(constant, constant, false));
  Fails(normalise(mean, constant, true), {op, "read-only"});
  CHECK(Get(constant) == Floats{0, 1});
}

TEST_CASE_METHOD(Mutation, "a write goes through an alias, whether or not the schema shows it") {
  const TensorHandle x = Make(Iota({2, 2}));
  const TensorHandle flipped = Slice(Dense(x), 0, 1, 2, -1);
  const TensorHandle aliases[] = {
      Op("aten::view", {x, {4}}),           runtime->Execute("aten::split.Tensor", {x, 2})[0],
      Op("aten::_unsafe_view", {x, {4}}),   Op("aten::einsum", {"ij->ji", {x}}),
      Op("aten::dropout", {x, 0.5, false}), Op("aten::to.dtype", {x, DType::kFloat32}),
  };
  float added = 0;
  for (const TensorHandle& alias : aliases) {
    CAPTURE(&alias - aliases);
    Do("aten::add_.Scalar", {alias, 1});
    ++added;
    CHECK(Get(x) == Floats{added, added + 1, added + 2, added + 3});
    CHECK(Get(Op("aten::clone", {flipped})) == Floats{added + 2, added + 3, added, added + 1});
  }
}

TEST_CASE_METHOD(Torch, "a view keeps its base alive") {
  const Releases releases;
  TensorHandle row = Op("aten::select.int", {releases.Lend(Iota({2, 2})), 0, 1});
  CHECK(Get(row) == Floats{2, 3});
  Ok(runtime->Synchronize());
  CHECK(releases.count() == 0);
  row = {};
  CHECK(releases.count() == 1);
}

TEST_CASE_METHOD(Torch, "a view of what had to be copied is an error, not a detached result") {
  const TensorHandle reversed = Slice(Iota({2, 2}), 1, 1, 2, -1);
  Fails(Try("aten::t", {reversed}), {"aten::t", "view", "has to be copied"});
  Fails(Try("aten::_unsafe_view", {reversed, {4}}), {"view"});
  Fails(Try("aten::unbind.int", {reversed}), {"view"});
  Fails(Try("aten::einsum", {"ii->i", Value::List{reversed}}), {"view"});
  const TensorHandle flat = Slice(Iota({2}), 0, 1, 2, -1);
  Fails(Try("aten::unflatten_dense_tensors", {flat, Value::List{Iota({2})}}), {"view"});
  Fails(Try("aten::set_.source_Tensor", {Iota({1}), reversed}), {"view"});
  CHECK(Get(Op("aten::contiguous", {reversed})) == Floats{1, 0, 3, 2});
}

TEST_CASE_METHOD(Torch, "writing a result that aliases a cached copy does not change the source") {
  const TensorHandle reversed = Slice(Iota({3}), 0, 2, 3, -1);
  const TensorHandle copy = Op("aten::contiguous", {reversed});
  Do(GENERATE("aten::zero_", "aten::neg_"), {copy});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{2, 1, 0});
  Do("aten::add_.Tensor", {Op("aten::contiguous", {reversed}), Iota({3})});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{2, 1, 0});
}

TEST_CASE_METHOD(Mutation, "any write invalidates a cached copy") {
  const TensorHandle x = Make(Iota({2}));
  const DenseHostTensor memory = Dense(x);
  const TensorHandle reversed = Slice(memory, 0, 1, 2, -1);
  const auto as_aten_sees_it = [&] { return Get(Op("aten::clone", {reversed})); };
  CHECK(as_aten_sees_it() == Floats{1, 0});
  Do("aten::add_.Scalar", {x, 1});
  CHECK(as_aten_sees_it() == Floats{2, 1});
  Do("aten::add_.Tensor", {x, x});
  CHECK(as_aten_sees_it() == Floats{4, 2});
  Do("aten::neg_", {Op("aten::select.int", {x, 0, 0})});
  CHECK(as_aten_sees_it() == Floats{4, -2});
  *static_cast<float*>(Ok(memory.MutableData())) = 9;
  CHECK(as_aten_sees_it() == Floats{4, 9});
}

TEST_CASE_METHOD(Torch, "ATen sees that two tensors of one buffer overlap") {
  const DenseHostTensor base = Iota({4});
  Do("aten::sub_.Tensor", {Slice(base, 0, 2, 2), Slice(base, 0, 0, 2)});
  CHECK(ValuesOf(base) == Floats{0, 1, 2, 2});
  Fails(Try("aten::sub_.Tensor", {Slice(base, 0, 1, 3), Slice(base, 0, 0, 3)}), {"single memory"});
  CHECK(ValuesOf(base) == Floats{0, 1, 2, 2});
}

TEST_CASE_METHOD(Mutation, "a sparse tensor's values alias the dense tensor that it was made of") {
  const TensorHandle values = Make(Host({2}, {1, 2}));
  const TensorHandle reversed = Slice(Dense(values), 0, 1, 2, -1);
  const TensorHandle sparse =
      Op("aten::sparse_coo_tensor.indices_size", {Host<int64_t>({1, 2}, {0, 2}), values, {3}});
  Do("aten::add_.Tensor", {values, values});
  CHECK(Get(Op("aten::to_dense", {sparse})) == Floats{2, 0, 4});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{4, 2});
  Do("aten::neg_", {Op("aten::_values", {sparse})});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{-4, -2});
  Do("aten::neg_", {sparse});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{4, 2});
}

TEST_CASE_METHOD(Mutation, "a tensor is usable once its failed write has been heard of") {
  const TensorHandle x = Make(Iota({2}));
  const TensorHandle view = Op("aten::alias", {x});
  const TensorHandle other = Make(Iota({3}));
  Fails(Try("aten::sub_.Tensor", {x, other}), {"must match"});
  CHECK(Get(Op("aten::neg", {view})) == Floats{0, -1});
  Do("aten::sub_.Scalar", {x, 1});
  CHECK(Get(view) == Floats{-1, 0});
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(Torch, "an out= that outgrows adopted memory is an error") {
  const Releases releases;
  const DenseHostTensor small = releases.Lend(Iota({2}));
  const TensorHandle out = small;
  Fails(Try("aten::neg.out", {Iota({100})}, {{"out", out}}), {"aten::neg.out", "no room"});
  CHECK(Get(out) == Floats{0, 1});
  Do("aten::neg.out", {Iota({2})}, {{"out", out}});
  CHECK(ValuesOf(small) == Floats{0, -1});
}

}  // namespace
}  // namespace gangway::test
