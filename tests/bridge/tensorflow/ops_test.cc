// Calling TensorFlow's ops and functions by name: attributes, lists, resources and mistakes.
#include <algorithm>

#include "tests/bridge/tensorflow/embedder.h"

namespace gangway::test {
namespace {

using Ints = std::vector<int32_t>;
using Strings = std::vector<std::string>;

DenseHostTensor Int(int32_t value) { return Host<int32_t>({}, {value}); }
StringHostTensor Text(std::string text) {
  return Ok(StringHostTensor::Create({}, {std::move(text)}));
}

// Has the functions square(x), negate(x), sum_and_product(x, y), and a loop's less(x, limit) and
// twice(x, limit).
class Ops {
 public:
  Ops() {
    const DType real = DType::kFloat32;
    tf.AddFunction("square", {real}, {{"Mul", {0, 0}}}, {1});
    tf.AddFunction("negate", {real}, {{"Neg", {0}}}, {1});
    tf.AddFunction("sum_and_product", {real, real}, {{"AddV2", {0, 1}}, {"Mul", {0, 1}}}, {2, 3});
    tf.AddFunction("less", {real, real}, {{"Less", {0, 1}}}, {2});
    tf.AddFunction("twice", {real, real}, {{"AddV2", {0, 0}}, {"Identity", {1}}}, {2, 3});
  }

  template <typename T = float>
  std::vector<T> Run(std::string_view op, absl::Span<const Value> args,
                     absl::Span<const Attr> attrs = {}, Where where = Where::current()) {
    return Read<T>(*rt, rt->Execute(op, args, attrs)[0], where);
  }
  Strings ReadText(const TensorHandle& tensor) {
    return Ok(rt->Get<StringHostTensor>(tensor)).strings();
  }

  Embedder tf;
  std::unique_ptr<Runtime> rt = tf.Connect();
};

TEST_CASE_METHOD(Ops, "plain numbers are inputs, in the dtype that the op gives them") {
  const DenseHostTensor x = Host({2, 2}, {1, -2, 3, 4});
  CHECK(Run("tf.Mul", {x, 2}) == Floats{2, -4, 6, 8});
  CHECK(Run("tf.Sub", {0.5, x}) == Floats{-0.5, 2.5, -2.5, -3.5});
  CHECK(Run("tf.Sum", {x, 0}) == Floats{4, 2});
  CHECK(Run("tf.Transpose", {x, {1, 0}}) == Floats{1, 3, -2, 4});
  CHECK(Run<int32_t>("tf.Range", {1, 6, 2}) == std::vector<int32_t>{1, 3, 5});
}

TEST_CASE_METHOD(Ops, "a result is copied to where the caller wants it, and that is counted") {
  const DenseHostTensor place = Host({2}, {0, 0});
  Ok(rt->ExecuteSync("tf.Neg", {Host({2}, {1, 2})}, {{kInto, place}}));
  CHECK(Ok(place.ToVector<float>()) == Floats{-1, -2});
  CHECK(CountCopies(rt->report(), CopyReason::kInto) == 1);
  Fails(rt->ExecuteSync("tf.Neg", {Iota({3})}, {{kInto, place}}), {"tf.Neg", "[3]", "[2]"});
  CHECK(Ok(place.ToVector<float>()) == Floats{-1, -2});
}

TEST_CASE_METHOD(Ops, "int, float, bool, string and type attributes reach the op") {
  const DenseHostTensor x = Host({2, 2}, {1, -2, 3, 4});
  CHECK(Run("tf.Unpack", {x}, {{"num", 2}, {"axis", 1}}) == Floats{1, 3});
  CHECK(Run("tf.LeakyRelu", {x}, {{"alpha", 0.25}}) == Floats{1, -0.5, 3, 4});
  CHECK(Run("tf.LeakyRelu", {x}, {{"alpha", 3}}) == Floats{1, -6, 3, 4});
  CHECK(Run("tf.MatMul", {x, x}, {{"transpose_a", true}}) == Floats{10, 10, 10, 20});
  CHECK(Run("tf.Einsum", {{x}}, {{"equation", "ij->ji"}}) == Floats{1, 3, -2, 4});
  CHECK(Run<int8_t>("tf.Cast", {x}, {{"DstT", DType::kInt8}}) == std::vector<int8_t>{1, -2, 3, 4});
  CHECK(Run<int32_t>("tf.Cast", {x}, {{"DstT", "int32"}}) == Ints{1, -2, 3, 4});
  const std::string separator("\0\xff", 2);
  CHECK(ReadText(rt->Execute("tf.StringJoin", {{Text("a"), Text("b")}},
                             {{"separator", separator}})[0]) == Strings{"a" + separator + "b"});
}

TEST_CASE("the manual's call gives the largest scores in order") {
  const auto runtime = MakeRuntime({});
  const DenseHostTensor scores = Host({4}, {3, 9, 1, 7});
  const DenseHostTensor k = Int(2);

  const absl::Status loaded = runtime->LoadPlugin("tensorflow");
  const Results top = runtime->Execute("tf.TopKV2", {scores, k}, {{"sorted", true}});
  const absl::StatusOr<DenseHostTensor> values = runtime->Get<DenseHostTensor>(top[0]);
  Ok(loaded);
  CHECK(Ok(Ok(values).ToVector<float>()) == Floats{9, 7});
}

TEST_CASE_METHOD(Ops, "an attribute that is left out, or none, takes its default") {
  const DenseHostTensor x = Host({1}, {-10});
  CHECK(Run("tf.LeakyRelu", {x}, {{"alpha", 0.5}}) == Floats{-5});
  CHECK(Run("tf.LeakyRelu", {x}) == Floats{-2});
  CHECK(Run("tf.LeakyRelu", {x}, {{"alpha", std::nullopt}}) == Floats{-2});
}

TEST_CASE_METHOD(Ops, "shape and tensor attributes reach the op") {
  const DenseHostTensor x = Iota({2, 1});
  for (const Value& shape : {Value{2, 1}, Value{-1, 1}, Value()}) {
    CHECK(Run("tf.EnsureShape", {x}, {{"shape", shape}}) == Floats{0, 1});
  }
  Fails(rt->ExecuteSync("tf.EnsureShape", {x}, {{"shape", {3, -1}}}), {"[3,?]"});
  Fails(rt->ExecuteSync("tf.EnsureShape", {x}, {{"shape", Value::List{}}}), {"[]"});

  for (const Floats& values : {Floats{7, 8}, Floats{9, 10}}) {
    CHECK(Run("tf.Const", {}, {{"value", Host({2}, values)}, {"dtype", DType::kFloat32}}) ==
          values);
  }
  const TensorHandle pending = rt->Execute("tf.Neg", {x})[0];
  CHECK(Run("tf.Const", {}, {{"value", pending}, {"dtype", DType::kFloat32}}) == Floats{0, -1});
  CHECK(ReadText(
            rt->Execute("tf.Const", {}, {{"value", Text("hi")}, {"dtype", DType::kString}})[0]) ==
        Strings{"hi"});
}

TEST_CASE_METHOD(Ops, "lists of ints, floats, strings, types and shapes reach the op") {
  CHECK(Run("tf.MaxPool", {Iota({1, 2, 4, 1})},
            {{"ksize", {1, 2, 2, 1}}, {"strides", {1, 2, 2, 1}}, {"padding", "VALID"}}) ==
        Floats{5, 7});
  CHECK(Run<int32_t>("tf.Bucketize", {Iota({4})}, {{"boundaries", {0.5, 2.5}}}) ==
        Ints{0, 1, 1, 2});

  // An Example whose feature "k" is the float 2.
  const std::string example("\x0a\x0f\x0a\x0d\x0a\x01k\x12\x08\x12\x06\x0a\x04\0\0\0\x40", 17);
  const Results parsed =
      rt->Execute("tf.ParseSingleExample", {Text(example), {Host({1}, {-1}), Host({2}, {5, 6})}},
                  {{"num_sparse", 0},
                   {"sparse_keys", Value::List{}},
                   {"sparse_types", Value::List{}},
                   {"dense_keys", {"k", "absent"}},
                   {"dense_shapes", {Value{1}, Value{2}}},
                   {"Tdense", {DType::kFloat32, "float32"}}});
  CHECK(Read(*rt, parsed[0]) == Floats{2});
  CHECK(Read(*rt, parsed[1]) == Floats{5, 6});
}

TEST_CASE_METHOD(Ops, "function attributes, and lists of them, reach the op") {
  const DenseHostTensor x = Host({}, {3});
  const Attr tout = {"Tout", {DType::kFloat32}};
  CHECK(Run("tf.PartitionedCall", {{x}}, {{"f", "square"}, tout}) == Floats{9});
  CHECK(Run("tf.PartitionedCall", {{x}}, {{"f", {"negate", {"_noinline", true}}}, tout}) ==
        Floats{-3});
  for (const int32_t choice : {0, 1}) {
    CHECK(Run("tf.If", {Int(choice), {x}},
              {{"then_branch", "square"}, {"else_branch", "negate"}, tout}) ==
          Floats{choice == 1 ? 9.0F : -3.0F});
    CHECK(Run("tf.Case", {Int(choice), {x}}, {{"branches", {"negate", "square"}}, tout}) ==
          Floats{choice == 1 ? 9.0F : -3.0F});
  }
  CHECK(Run("tf.While", {{x, Host({}, {20})}}, {{"cond", "less"}, {"body", "twice"}}) ==
        Floats{24});
}

TEST_CASE_METHOD(Ops, "a registered function is called like an op, even one added later") {
  const Results both = rt->Execute("tf.sum_and_product", {Host({2}, {2, 3}), Host({2}, {4, 5})});
  CHECK(Read(*rt, both[0]) == Floats{6, 8});
  CHECK(Read(*rt, both[1]) == Floats{8, 15});

  Fails(rt->ExecuteSync("tf.fourth", {both[0]}), {"tf.fourth"});
  tf.AddFunction("fourth", {DType::kFloat32}, {{"Square", {0}}, {"Square", {1}}}, {2});
  CHECK(Run("tf.fourth", {both[0]}) == Floats{1296, 4096});
  Fails(rt->ExecuteSync("tf.fourth", {Int(1)}), {"tf.fourth", "int32", "float32"});
}

TEST_CASE_METHOD(Ops, "a list input takes tensors of any type, and inputs go by name too") {
  const TensorHandle theirs = rt->Execute("tf.Neg", {Host({1}, {2})})[0];
  CHECK(Run("tf.ConcatV2", {{Iota({2}), theirs, Iota({0}), theirs}, Int(0)}) ==
        Floats{0, 1, -2, -2});
  CHECK(Run("tf.Sub", {}, {{"y", theirs}, {"x", Host({1}, {5})}}) == Floats{7});

  const Results mixed = rt->Execute("tf.IdentityN", {{Int(4), Text("x"), theirs}});
  CHECK(Read<int32_t>(*rt, mixed[0]) == Ints{4});
  CHECK(ReadText(mixed[1]) == Strings{"x"});
  CHECK(Read(*rt, mixed[2]) == Floats{-2});
}

TEST_CASE_METHOD(Ops, "an op gives one result for each output, and a list output is one list") {
  const Results top = rt->Execute("tf.TopKV2", {Host({4}, {3, 9, 1, 7}), Int(2)});
  CHECK(Ok(top.Await()).size() == 2);
  CHECK(Read(*rt, top[0]) == Floats{9, 7});
  CHECK(Read<int32_t>(*rt, top[1]) == Ints{1, 3});
  Fails(top[2].Await(), {"2"});

  const Results parts = rt->Execute("tf.Split", {Int(0), Iota({6})}, {{"num_split", 3}});
  const Values values = Ok(parts.Await());
  REQUIRE(values.size() == 1);
  REQUIRE(values[0].As<Value::List>() != nullptr);
  CHECK(values[0].As<Value::List>()->size() == 3);
  CHECK(Read(*rt, parts[2]) == Floats{4, 5});
  CHECK(Run("tf.AddN", values) == Floats{6, 9});

  CHECK(Ok(rt->ExecuteSync("tf.NoOp", {})).empty());
}

TEST_CASE_METHOD(Ops, "resources, variants and quantised tensors travel as opaque handles") {
  const TensorHandle resource = NewResource(*rt, Iota({2}));
  Ok(rt->ExecuteSync("tf.AssignAddVariableOp", {resource, Host({2}, {10, 10})}));
  CHECK(Read(*rt, ReadResource(*rt, resource)) == Floats{10, 11});

  const TensorHandle variant = rt->Execute("tf.OptionalFromValue", {{Iota({2})}})[0];
  CHECK(Run("tf.OptionalGetValue", {variant},
            {{"output_types", {DType::kFloat32}}, {"output_shapes", Value::List{Value{2}}}}) ==
        Floats{0, 1});

  const TensorHandle quantised =
      rt->Execute("tf.Bitcast", {Host<int8_t>({1}, {-5})}, {{"type", "qint8"}})[0];
  CHECK(Run<int8_t>("tf.Bitcast", {quantised}, {{"type", DType::kInt8}}) ==
        std::vector<int8_t>{-5});

  for (const TensorHandle& opaque : {resource, variant, quantised}) {
    CHECK(Ok(opaque.Await()).dtype() == DType::kOpaque);
    Fails(rt->Get<DenseHostTensor>(opaque), {"no dense form"});
    Fails(rt->ToDLPack(opaque), {"no dense form"});
    Fails(rt->ExecuteSync("tf.Relu", {opaque}), {"tf.Relu"});
  }
}

TEST_CASE_METHOD(Ops, "a bad call fails on one line that names the op and the cause") {
  struct Case {
    const char* op;
    std::vector<Value> args;
    std::vector<Attr> attrs;
    const char* cause;
  };
  const DenseHostTensor x = Iota({2, 3});
  const std::vector<Attr> window = {{"strides", {1, 1, 1, 1}}, {"padding", "SAME"}};
  const std::vector<Attr> pool = {window[0], window[1], {"ksize", {1, 2, 2, 1}}};
  const Case cases[] = {
      {"tf.Sub", {x}, {}, "input 'y' is missing"},
      {"tf.AddV2", {x}, {}, "input 'y' is missing"},
      {"tf.Relu", {x, x}, {}, "too many positional arguments"},
      {"tf.Relu", {x}, {{"alpha", 1}}, "unknown argument 'alpha'"},
      {"tf.Relu", {x}, {{"T", DType::kInt32}}, "must agree"},
      {"tf.Relu", {{x}}, {}, "it needs a tensor, or numbers"},
      {"tf.Mul", {Int(2), 2.5}, {}, "input 'y'"},
      {"tf.Mul", {x, std::nullopt}, {}, "input 'y': it needs a tensor"},
      {"tf.AddV2", {x, Int(1)}, {}, "must agree"},
      {"tf.AddV2", {x, Iota({3, 2})}, {}, "Incompatible shapes"},
      {"tf.AddN", {x}, {}, "must be a list of tensors"},
      {"tf.AddN", {Value::List{}}, {}, "must be at least 1"},
      {"tf.Sqrt", {Int(4)}, {}, "must be one of"},
      {"tf.MatMul", {x, x}, {}, "[2,3]"},
      {"tf.MatMul", {x, x}, {{"transpose_a", "yes"}}, "expected a bool"},
      {"tf.MatMul", {x, x}, {{"a", x}}, "given twice"},
      {"tf.Cast", {x}, {}, "'DstT' (type) is missing"},
      {"tf.Cast", {x}, {{"DstT", DType::kInt2}}, "no such dtype"},
      {"tf.Cast", {x}, {{"DstT", "float33"}}, "float33"},
      {"tf.LeakyRelu", {x}, {{"alpha", 1e300}}, "does not fit a float32"},
      {"tf.Split", {Int(0), x}, {{"num_split", int64_t{1} << 40}}, "results"},
      {"tf.EnsureShape", {x}, {{"shape", {-2}}}, "negative"},
      {"tf.ExpandDims", {Iota(std::vector<int64_t>(254, 1)), Int(0)}, {}, "rank 254"},
      {"tf.Conv2D", {Iota({8, 8, 3}), Iota({3, 3, 3, 1})}, window, "'input' has rank 3"},
      {"tf.DepthwiseConv2dNative", {Iota({1, 8, 8, 3}), x}, window, "'filter' has rank"},
      {"tf.Conv2DBackpropFilter", {x, Int(0), x}, window, "Reshape it to rank 4"},
      {"tf.Conv3D", {x, x}, {{"strides", {1, 1, 1, 1, 1}}, {"padding", "SAME"}}, "rank 5"},
      {"tf.MaxPool", {Iota({8, 8, 3})}, pool, "dimension"},
      {"tf.AvgPool", {Iota({8, 8, 3})}, pool, "dimension"},
      {"tf.DecodePng", {Text("not an image")}, {}, "Unknown image file format"},
      {"tf.PartitionedCall", {{x}}, {{"f", "absent"}, {"Tout", {DType::kFloat32}}}, "'absent'"},
      {"tf.PartitionedCall", {{x}}, {{"f", "square"}, {"Tout", {DType::kInt32}}}, "'Tout'"},
      {"tf.Abort", {}, {}, "ends the process"},
      {"tf.Assign", {x, x}, {}, "tf.AssignVariableOp"},
      {"tf.Recv", {}, {}, "inside a graph"},
      {"tf._Arg", {}, {}, "internal"},
  };
  for (const Case& each : cases) {
    CAPTURE(each.op, each.cause);
    const absl::Status status = rt->ExecuteSync(each.op, each.args, each.attrs).status();
    Fails(status, {each.op, each.cause});
    CHECK(status.message().find('\n') == std::string_view::npos);
    Fails(rt->Execute(each.op, each.args, each.attrs)[0].Await(), {each.op, each.cause});
  }
  CHECK(Run("tf.Neg", {Iota({2})}) == Floats{0, -1});
}

TEST_CASE_METHOD(Ops, "TensorFlow's error reaches dependants only, with where the op was issued") {
  const DenseHostTensor x = Iota({2, 3});
  const std::string line = "ops_test.cc:" + std::to_string(Where::current().line() + 1);
  const TensorHandle bad = rt->Execute("tf.MatMul", {x, x})[0];
  const absl::Status status = rt->Execute("tf.Neg", {bad})[0].Await().status();
  Fails(status, {"tf.MatMul", line});
  CHECK(status.code() == absl::StatusCode::kInvalidArgument);
  CHECK(Run("tf.Neg", {x}).back() == -5);
}

TEST_CASE_METHOD(Ops, "an unknown op suggests near names") {
  Fails(rt->ExecuteSync("tf.Matmul", {}), {"tf.Matmul", "tf.MatMul"});
  Fails(rt->ExecuteSync("tf.conv2d", {}), {"tf.Conv2D"});
  Fails(rt->ExecuteSync("tf.Sofmax", {}), {"tf.Softmax"});
  Fails(rt->ExecuteSync("Softmax", {}), {"tf."});
  Fails(rt->ExecuteSync("tf.", {}), {"tf."});
  Fails(rt->ExecuteSync(std::string_view("tf.Neg\0x", 8), {Iota({1})}), {"tf.Neg"});
}

TEST_CASE_METHOD(Ops, "a temporary argument is released once, after any result made of it") {
  const Releases releases;
  CHECK(Run("tf.Neg", {releases.Lend(Iota({2}))}) == Floats{0, -1});
  Fails(rt->ExecuteSync("tf.Sub", {releases.Lend(Iota({2})), Iota({3})}), {"tf.Sub"});
  CHECK(releases.count() == 2);
  Values same = Ok(rt->ExecuteSync("tf.Identity", {releases.Lend(Iota({2}))}));
  CHECK(releases.count() == 2);
  CHECK(Read(*rt, *same[0].As<TensorHandle>()) == Floats{0, 1});
  same.clear();
  CHECK(releases.count() == 3);
}

TEST_CASE("an op that returns more than it is given never runs on the issuing thread") {
  const auto queue = std::make_shared<ManualQueue>();
  const auto runtime = MakeRuntime({"tensorflow"}, {.work_queue = queue});
  for (int i = 0; i < 20; ++i) Ok(runtime->ExecuteSync("tf.Range", {Int(0), Int(9), Int(1)}));
  const TensorHandle range = runtime->Execute("tf.Range", {Int(0), Int(2), Int(1)})[0];
  CHECK(queue->size() == 1);
  queue->Drain();
  CHECK(Read<int32_t>(*runtime, range) == Ints{0, 1});
}

}  // namespace
}  // namespace gangway::test
