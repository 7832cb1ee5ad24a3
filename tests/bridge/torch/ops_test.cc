// Calling ATen ops: arguments, results, errors, thread state, and the native kernels.
#include <limits>

#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

// The same value, with its host tensors copied to plain ATen.
Value ForPlain(const Value& value) {
  if (const auto* tensor = value.As<TensorHandle>()) {
    return Aten::CopyOf(Ok(tensor->Await<DenseHostTensor>()));
  }
  Value copy = value;
  if (auto* items = copy.As<Value::List>()) {
    for (Value& item : *items) item = ForPlain(item);
  }
  return copy;
}

struct SampleCall {
  const char* op;
  std::vector<Value> args;
  std::vector<Attr> attrs;
};

TEST_CASE_METHOD(Torch, "every kind of argument gives what plain ATen gives") {
  const TensorHandle x = Iota({2, 3});
  const TensorHandle image = Iota({1, 2, 4, 4});
  const TensorHandle integers = Host<int32_t>({3}, {7, -7, 9});
  const SampleCall calls[] = {
      {"aten::sub.Tensor", {x, Iota({3})}},
      {"aten::add.Tensor", {x, x}, {{"alpha", 2.5}}},
      {"aten::add.Tensor", {x}, {{"other", x}}},
      {"aten::add.Tensor", {integers, 2}},
      {"aten::mul.Tensor", {integers, 0.5}},
      {"aten::add.Scalar", {integers, true}},
      {"aten::div.Tensor_mode", {integers, 2}, {{"rounding_mode", "floor"}}},
      {"aten::clamp", {x, {}, 3}},
      {"aten::sum.dim_IntList", {x, {-1}, true}, {{"dtype", DType::kFloat64}}},
      {"aten::sum.dim_IntList", {x, {}}},
      {"aten::cat", {{x, x, x}, 1}},
      {"aten::index.Tensor", {x, {{}, Host<int64_t>({2}, {2, 0})}}},
      {"aten::conv2d", {image, Iota({3, 2, 2, 2})}},
      {"aten::max_pool2d_with_indices", {image, {2, 2}}},
      {"aten::split.Tensor", {x, 2, 1}},
      {"aten::arange.start_step", {1, 8, 3}, {{"dtype", DType::kInt16}}},
      {"aten::einsum", {"ij,kj->ik", {x, x}}},
      // Guards let these through.
      {"aten::ctc_loss.IntList",
       {Iota({4, 2, 3}), Host<int64_t>({2, 2}, {1, -1, 2, 1}), {4, 4}, {1, 2}}},
      {"aten::lstm_cell", {x, {x, x}, Iota({12, 3}), Iota({12, 3})}},
      {"aten::lu_unpack", {x, Host<int32_t>({2}, {2, 2})}},
      {"aten::linalg_ldl_solve", {Iota({2, 2}), Host<int32_t>({2}, {-2, -2}), x}},
      {"aten::segment_reduce", {x, "sum"}, {{"offsets", Host<int64_t>({2}, {0, 2})}}},
  };
  for (const SampleCall& call : calls) {
    CAPTURE(call.op, &call - calls);
    std::vector<Attr> attrs = call.attrs;
    for (Attr& attr : attrs) attr.value = ForPlain(attr.value);
    const std::vector<Aten> expected =
        Ok(Plain(call.op, *ForPlain(call.args).As<Value::List>(), attrs));
    const Results results = runtime->Execute(call.op, call.args, call.attrs);
    for (size_t i = 0; i < expected.size(); ++i) {
      const DenseHostTensor result = Dense(results[i]);
      CHECK(Name(result.dtype()) == Name(expected[i].dtype()));
      CHECK(ToInts(result.shape()) == ToInts(expected[i].shape()));
      CHECK(BytesOf(result) == BytesOf(expected[i].ToHost()));
    }
    Fails(results[expected.size()].Await(), {"no result"});
  }
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "devices, memory formats, complex numbers and one-for-all sizes pass") {
  const Value device = GENERATE(Value(Device::Cpu()), Value("cpu"));
  CHECK(Get(Op("aten::ones", {{2}}, {{"device", device}, {"layout", "strided"}})) == Floats{1, 1});
  const TensorHandle image = Iota({1, 2, 2, 2});
  const TensorHandle last = Op("aten::clone", {image}, {{"memory_format", "channels_last"}});
  CHECK(ToInts(Dense(last).strides()) == Ints{8, 1, 4, 2});
  CHECK(Get(Op("aten::max_pool2d", {image, 2})) == Floats{3, 7});
  const TensorHandle turned = Op("aten::mul.Scalar", {Iota({2}), std::complex<double>(0, 2)});
  CHECK(Get(Op("aten::imag", {turned})) == Floats{0, 2});
}

TEST_CASE_METHOD(Torch, "results need not be tensors") {
  const TensorHandle x = Iota({2, 3});
  CHECK(*Do("aten::size.int", {x, 1})[0].As<int64_t>() == 3);
  CHECK(*Do("aten::equal", {x, x})[0].As<bool>());
  CHECK(*Do("aten::item", {Op("aten::sum", {x})})[0].As<double>() == 15);
  CHECK(
      *Do("aten::item", {Host<std::complex<float>>({}, {{1, 2}})})[0].As<std::complex<double>>() ==
      std::complex<double>(1, 2));
  CHECK(*Do("aten::promote_types", {DType::kInt8, DType::kUInt8})[0].As<DType>() == DType::kInt16);
  CHECK(Do("aten::unbind.int", {x})[0].As<Value::List>()->size() == 2);
  CHECK(Do("aten::_foreach_zero_", {{x}}).empty());
  const Values gradients = Do("aten::convolution_backward", {Iota({1, 1, 2}),
                                                             Iota({1, 1, 2}),
                                                             Iota({1, 1, 1}),
                                                             {},
                                                             {1},
                                                             {0},
                                                             {1},
                                                             false,
                                                             {0},
                                                             1,
                                                             {false, true, false}});
  CHECK(gradients[0].As<Value::None>() != nullptr);
  CHECK(Get(*gradients[1].As<TensorHandle>()) == Floats{1});
}

TEST_CASE_METHOD(Torch, "a bad call is an error that names the op and the cause") {
  const TensorHandle x = Iota({2, 3});
  const TensorHandle lowest = Host<int32_t>({1}, {std::numeric_limits<int32_t>::min()});
  const TensorHandle square = Iota({2, 2});
  const TensorHandle far = Host<int64_t>({2}, {0, int64_t{1} << 33});
  const auto pivots = [](int32_t first, int32_t second) {
    return Host<int32_t>({2}, {first, second});
  };
  const std::pair<SampleCall, const char*> calls[] = {
      {{"aten::add", {x, x}}, "aten::add"},
      {{"aten::sub.Tensr", {x, x}}, "aten::sub.Tensor"},
      {{"aten::sub.Tensor", {x}}, "'other' is missing"},
      {{"aten::sub.Tensor", {x, x, 2}}, "too many positional"},
      {{"aten::sub.Tensor", {x, x}, {{"self", x}}}, "given twice"},
      {{"aten::sub.Tensor", {x, "one"}}, "needs a tensor"},
      {{"aten::sub.Tensor", {x, Iota({2})}}, "must match"},
      {{"aten::select.int", {x, 0, 2}}, "out of range"},
      {{"aten::clone", {x}, {{"memory_format", "rows"}}}, "channels_last"},
      {{"aten::ones", {{2}}, {{"device", "cuda:0"}}}, "no device"},
      {{"aten::rand_like", {x}, {{"dtype", DType::kInt4}}}, "no dtype"},
      {{"aten::bernoulli", {x}, {{"generator", 1}}}, "needs a generator"},
      {{"aten::bernoulli", {x}, {{"generator", x}}}, "needs a generator"},
      {{"aten::as_strided", {x, {7}, {1}}}, "out of bounds"},
      {{"aten::as_strided", {x, {2}, {-1}, 1}}, "egative"},
      {{"aten::empty.memory_format", {{int64_t{1} << 58}}}, "allocate"},
      // Each of these crashes plain ATen, or makes it read out of bounds.
      {{"aten::div.Tensor_mode", {lowest, -1}, {{"rounding_mode", "trunc"}}}, "overflows"},
      {{"aten::native_batch_norm", {x, {}, {}, Iota({1}), Iota({1}), false, 0.1, 1e-5}}, "3 elem"},
      {{"aten::native_batch_norm", {x, {}, {}, {}, {}, false, 0.1, 1e-5}}, "running_mean"},
      {{"aten::_reshape_alias", {x, {100}, {1}}}, "outside its storage"},
      {{"aten::sparse_coo_tensor.indices_size", {Host<int64_t>({1, 1}, {9}), Iota({1}), {2}}},
       "inconsistent"},
      {{"aten::reflection_pad1d", {x, {1}}}, "list of 2"},
      {{"aten::ctc_loss.IntList", {Iota({4, 1, 3}), far, Value::List{4}, Value::List{2}}},
       "labels"},
      {{"aten::lstm_cell", {square, {square, square}, square, square}}, "8 rows"},
      {{"aten::lu_unpack", {square, Host<int32_t>({0}, {})}}, "shape [2]"},
      {{"aten::linalg_ldl_solve", {square, pivots(1, 1 << 30), square}}, "between -2 and 2"},
      {{"aten::linalg_ldl_solve", {square, pivots(1, -2), square}}, "ldl_factor"},
      {{"aten::segment_reduce", {x, "sum"}, {{"offsets", far}}}, "between 0 and 2"},
      {{"aten::max_pool2d_with_indices_backward",
        {Iota({1, 1, 1}), Iota({1, 2, 2}), 2, 2, 0, 1, false, Host<int64_t>({1, 1, 1}, {4})}},
       "between -1 and 3"},
      {{"aten::embedding_dense_backward", {square, far, 2, -1, true}}, "between 0 and 1"},
      {{"aten::_weight_norm_interface", {x, Iota({0}), 0}}, "2 elements"},
      {{"aten::_convert_indices_from_coo_to_csr", {far, 2}}, "between 0 and 1"},
      {{"aten::_lazy_clone", {x}}, "aten::clone"},
  };
  for (const auto& [call, cause] : calls) {
    Fails(Try(call.op, call.args, call.attrs), {call.op, cause});
  }
  CHECK(Get(x) == Floats{0, 1, 2, 3, 4, 5});
}

TEST_CASE_METHOD(Torch, "a tensor with no dense form goes from op to op, and does not convert") {
  const TensorHandle x = Iota({2, 2});
  const TensorHandle sparse = Op("aten::to_sparse", {x});
  const TensorHandle rows = Op("aten::to_sparse_csr", {x});
  const TensorHandle quantised = Op("aten::quantize_per_tensor", {x, 0.5, 0, "qint8"});
  const TensorHandle meta = Op("aten::neg", {Op("aten::ones", {{2, 2}}, {{"device", "meta"}})});
  for (const TensorHandle& opaque : {sparse, rows, quantised, meta}) {
    CHECK(Ok(opaque.Await()).dtype() == DType::kOpaque);
    CHECK(ShapeOf(opaque) == Ints{2, 2});
    Fails(runtime->Get<DenseHostTensor>(opaque), {"no dense form"});
    Fails(runtime->ToDLPack(opaque), {"no dense form"});
  }
  Do("aten::mul_.Tensor", {sparse, 2});
  CHECK(Get(Op("aten::to_dense", {sparse})) == Floats{0, 2, 4, 6});
  CHECK(Get(Op("aten::add.Tensor", {x, rows})) == Floats{0, 2, 4, 6});
  CHECK(Get(Op("aten::dequantize.self", {quantised})) == Floats{0, 1, 2, 3});
}

TEST_CASE("the issuing thread's modes apply on the worker, and do not stay there") {
  const Torch torch({.work_queue = MakeThreadPool(1)});
  const Aten weight = Aten::CopyOf(Iota({2, 2}));
  weight.RequireGrad();
  const TensorHandle trained = torch.Adopt(weight);
  Promise<AnyTensor> promise;
  const TensorHandle x = promise.async();
  TensorHandle no_grad, inference, autocast;
  InMode(AtenMode::kNoGrad, [&] { no_grad = torch.Op("aten::mm", {x, trained}); });
  InMode(AtenMode::kInference, [&] { inference = torch.Op("aten::mm", {x, trained}); });
  InMode(AtenMode::kAutocastToBFloat16, [&] { autocast = torch.Op("aten::mm", {x, x}); });
  const TensorHandle with_grad = torch.Op("aten::mm", {x, trained});
  const TensorHandle plain = torch.Op("aten::mm", {x, x});
  promise.Set(Iota({2, 2}));

  CHECK(torch.Get(no_grad) == Floats{2, 3, 6, 11});
  CHECK_FALSE(torch.Borrow(no_grad).is_inference());
  CHECK(torch.Borrow(inference).is_inference());
  CHECK(Ok(autocast.Await()).dtype() == DType::kBFloat16);
  Fails(with_grad.Await(), {"aten::mm", "requires grad", "autograd does not cross"});
  CHECK(Ok(plain.Await()).dtype() == DType::kFloat32);
  CHECK_FALSE(torch.Borrow(plain).is_inference());
}

TEST_CASE_METHOD(Torch, "a tensor that requires grad can be written with grad mode off") {
  const Aten weight = Aten::CopyOf(Iota({2}));
  weight.RequireGrad();
  const TensorHandle trained = Adopt(weight);
  Fails(Try("aten::sub.Tensor", {trained, trained}), {"requires grad"});
  InMode(AtenMode::kNoGrad, [&] { Do("aten::neg_", {trained}); });
  CHECK(ValuesOf(weight) == Floats{0, -1});
}

TEST_CASE_METHOD(Torch, "a tensor that was used in inference mode can be written outside it") {
  const TensorHandle x = Iota({2});
  InMode(AtenMode::kInference, [&] { Do("aten::neg", {x}); });
  Do("aten::sub_.Scalar", {x, 1});
  CHECK(Get(x) == Floats{-1, 0});
}

TEST_CASE_METHOD(Torch, "the native kernels leave a tensor that requires grad to PyTorch") {
  const Aten weight = Aten::CopyOf(Iota({2}));
  const TensorHandle trained = Adopt(weight);
  weight.RequireGrad();
  Fails(Try("aten::add.Tensor", {Iota({2}), trained}), {"requires grad"});
  InMode(AtenMode::kNoGrad, [&] { Do("aten::add_.Tensor", {trained, trained}); });
  Fails(Try("aten::mul_.Tensor", {trained, trained}), {"requires grad"});
  CHECK(ValuesOf(weight) == Floats{0, 2});
}

TEST_CASE_METHOD(Torch, "a native write counts in a tensor's version, and obeys inference mode") {
  const Aten theirs = Aten::CopyOf(Iota({2}));
  Do("aten::relu_", {Adopt(theirs)});
  CHECK(theirs.version() == 1);

  TensorHandle inferred;
  InMode(AtenMode::kInference, [&] {
    inferred = Adopt(Aten::CopyOf(Iota({2})));
    Do("aten::add_.Tensor", {inferred, inferred});
  });
  CHECK(Get(inferred) == Floats{0, 2});
  CHECK(runtime->report().native_ops == 2);
  Fails(Try("aten::mul_.Tensor", {inferred, inferred}), {"inference tensor"});
}

TEST_CASE_METHOD(Torch, "an op fails if the default dtype has changed since it was issued") {
  Promise<AnyTensor> promise;
  const TensorHandle sine = Op("aten::sin", {promise.async()});
  SetDefaultDtype(DType::kFloat64);
  promise.Set(Host<int32_t>({1}, {1}));
  const absl::Status status = sine.Await().status();
  SetDefaultDtype(DType::kFloat32);
  Fails(status, {"aten::sin", "default dtype"});
}

TEST_CASE_METHOD(Torch, "a call that is refused before PyTorch sees it is not a fallback") {
  const TensorHandle reversed = Slice(Iota({2}), 0, 1, 2, -1);
  Fails(runtime->Execute("aten::neg", {reversed}, {}, {.copy = CopyPolicy::kNever}).Await(),
        {"negative"});
  CHECK(runtime->report().fallback_ops == 0);
  Fails(Try("aten::mm", {reversed, reversed}), {"matrix"});
  CHECK(runtime->report().fallback_ops == 1);
}

// Every pair of awkward values, in a length that leaves a tail after any vector width.
std::pair<DenseHostTensor, DenseHostTensor> AwkwardOperands() {
  using Limits = std::numeric_limits<float>;
  const Floats awkward = {0.0F,
                          -0.0F,
                          1.1F,
                          -3.7F,
                          Limits::max(),
                          Limits::denorm_min(),
                          Limits::min(),
                          -Limits::infinity(),
                          Limits::infinity()};
  Floats a = {Limits::quiet_NaN(), 1};
  Floats b = {1, Limits::quiet_NaN()};
  for (const float first : awkward) {
    a.insert(a.end(), awkward.size(), first);
    b.insert(b.end(), awkward.begin(), awkward.end());
  }
  const auto size = static_cast<int64_t>(a.size());
  return {Host({size}, a), Host({size}, b)};
}

TEST_CASE_METHOD(Torch, "the native kernels equal ATen's bit for bit") {
  const std::string op = GENERATE("aten::add.Tensor", "aten::add_.Tensor", "aten::mul.Tensor",
                                  "aten::mul_.Tensor", "aten::relu", "aten::relu_");
  const Origin origin = EachOrigin();
  CAPTURE(op, origin);
  const auto [a, b] = AwkwardOperands();
  const size_t arity = op.starts_with("aten::relu") ? 1 : 2;
  const Aten plain_a = Aten::CopyOf(a);
  const Aten expected = Ok(Plain(op, Args({plain_a, Aten::CopyOf(b)}).first(arity)))[0];

  const TensorHandle ours = From(origin, a);
  const TensorHandle other = From(origin, b);
  Ok(runtime->Synchronize());
  runtime->ResetReport();
  const TensorHandle result = Op(op, Args({ours, other}).first(arity));
  CHECK(BytesOf(Dense(result)) == BytesOf(expected.ToHost()));
  CHECK(BytesOf(Dense(ours)) == BytesOf(plain_a.ToHost()));
  CHECK(runtime->report().native_ops == 1);
  CHECK(runtime->report().fallback_ops == 0);
  CHECK(Copies() == 0);
}

TEST_CASE_METHOD(Torch, "what the native kernels decline falls back, with ATen's semantics") {
  const TensorHandle x = Iota({2, 2});
  const TensorHandle transposed = Permute(Iota({2, 2}), {1, 0});
  const TensorHandle doubles = Host<double>({2, 2}, {1, 2, 3, 4});
  CHECK(Get(Op("aten::add.Tensor", {x, x}, {{"alpha", 2}})) == Floats{0, 3, 6, 9});
  CHECK(Get(Op("aten::add.Tensor", {x, Iota({2})})) == Floats{0, 2, 2, 4});
  CHECK(Read<double>(*runtime, Op("aten::mul.Tensor", {x, doubles})) ==
        std::vector<double>{0, 2, 6, 12});
  CHECK(ToInts(Dense(Op("aten::relu", {transposed})).strides()) == Ints{1, 2});
  CHECK(runtime->report().fallback_ops == 4);
  for (const Report::Op& op : runtime->report().ops) CHECK(op.declined_calls == op.calls);

  const TensorHandle negated = Op("aten::_neg_view", {Iota({2})});
  CHECK(Get(Op("aten::relu", {negated})) == Floats{0, 0});
  Do("aten::add_.Tensor", {negated, Host({2}, {5, 5})});
  CHECK(Get(negated) == Floats{5, 4});

  const DenseHostTensor row = Iota({4});
  Fails(Try("aten::add_.Tensor", {Slice(row, 0, 1, 3), Slice(row, 0, 0, 3)}), {"single memory"});
  Fails(Try("aten::mul_.Tensor", {Broadcast(Iota({1}), {3}), Iota({3})}), {"single memory"});
  CHECK(ValuesOf(row) == Floats{0, 1, 2, 3});
}

}  // namespace
}  // namespace gangway::test
