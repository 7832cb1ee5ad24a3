// A user's kernels for ATen's ops: their names, arguments and results, and checking them.
#include "gangway/views.h"
#include "host_runtime/internal/base/status.h"
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

// aten::neg for float32, with `error` added to the last element.
Kernel Negation(float error = 0) {
  return [error](KernelCall& call) -> absl::StatusOr<Values> {
    GW_ASSIGN_OR_RETURN(const DenseTensor self, call.Dense(call["self"]));
    if (self.dtype() != DType::kFloat32) return Decline("it takes only float32");
    GW_ASSIGN_OR_RETURN(const DenseHostTensor x, DenseHostTensor::From(self));
    GW_ASSIGN_OR_RETURN(const Floats values, x.ToVector<float>());
    GW_ASSIGN_OR_RETURN(const DenseTensor output, call.Output(0, x.dtype(), x.shape()));
    auto* negated = static_cast<float*>(const_cast<void*>(output.data()));
    std::ranges::transform(values, negated, std::negate<>());
    negated[values.size() - 1] += error;
    GW_ASSIGN_OR_RETURN(const DenseHostTensor result, DenseHostTensor::From(output));
    return Values{result};
  };
}

Report::Op RowOf(const Runtime& runtime, std::string_view op) {
  const Report report = runtime.report();
  const auto row = std::ranges::find(report.ops, op, &Report::Op::name);
  REQUIRE(row != report.ops.end());
  return *row;
}

TEST_CASE_METHOD(Torch, "a kernel's name is checked, and has one spelling") {
  Fails(runtime->AddKernel("aten::_softmaxx", Negation()), {"aten::_softmaxx", "aten::_softmax"});
  Fails(runtime->AddKernel("aten::sub", Negation()), {"aten::sub.Tensor"});
  Ok(runtime->AddKernel("aten::neg.default", Negation()));
  Fails(runtime->AddKernel("aten::neg", Negation()), {"aten::neg"});
  Do("aten::neg", {Iota({2})});
  Do("aten::neg.default", {Iota({2})});
  CHECK(RowOf(*runtime, "aten::neg").calls == 2);
  CHECK(runtime->report().fallback_ops == 0);
}

TEST_CASE("a wrong name that came before its plugin is an error when that is loaded") {
  const auto runtime = MakeRuntime({});
  Ok(runtime->AddKernel("aten::_softmaxx", Negation()));
  Fails(runtime->LoadPlugin("torch"), {"aten::_softmaxx"});
}

TEST_CASE_METHOD(Torch, "a kernel's arguments are bound to the schema, however they were spelled") {
  std::vector<int64_t> seen;
  Ok(runtime->AddKernel("aten::argmax", [&](KernelCall& call) -> absl::StatusOr<Values> {
    const bool bound = call.args().size() == 3 && call.name(1) == "dim";
    if (bound) seen.insert(seen.end(), {*call["dim"].As<int64_t>(), *call["keepdim"].As<bool>()});
    return Decline("it only looks");
  }));
  const DenseHostTensor x = Iota({2, 3});
  Ok(runtime->ExecuteSync("aten::argmax", {x, 1}));
  Ok(runtime->ExecuteSync("aten::argmax", {x}, {{"keepdim", true}, {"dim", 0}}));
  Ok(runtime->ExecuteSync("aten::argmax", {}, {{"dim", 1}, {"self", x}}));
  CHECK(seen == Ints{1, 0, 0, 1, 1, 0});
  const Report::Op row = RowOf(*runtime, "aten::argmax");
  REQUIRE(row.declines.size() == 1);
  CHECK((row.declines[0].reason == "it only looks" && row.declines[0].count == 3));
  CHECK(row.signatures.front().signature == "self=float32[2,3], dim=1");
  CHECK(row.signatures.front().count == 2);
}

TEST_CASE_METHOD(Torch, "a wrong number or kind of results is an error") {
  Values wrong = GENERATE(Values{}, Values{Iota({1}), Iota({1})}, Values{1.5});
  Ok(runtime->AddKernel("aten::neg", [&](KernelCall&) { return wrong; }));
  Fails(Try("aten::neg", {Iota({1})}), {"aten::neg", "result"});
}

struct Slab {
  static constexpr std::string_view kTypeName = "slab";
  DType dtype() const { return memory.dtype(); }
  Dims shape() const { return memory.shape(); }
  Device device() const { return Device::Cpu(); }
  std::vector<DenseTensor> buffers() const { return {memory}; }

  DenseHostTensor memory;
};

TEST_CASE_METHOD(Torch, "a kernel is not given a user's tensors that partly overlap its output") {
  Ok(runtime->registry().Add(
      "slab_to_host", Cost::kShare,
      [](const Slab& slab, const ConversionContext&) { return slab.memory; }));
  Ok(runtime->AddKernel("aten::sub_.Tensor",
                        [](KernelCall& call) { return Values{call["self"]}; }));
  const DenseHostTensor a = Iota({5});
  const DenseHostTensor tail = *Slice(a, 0, 1, 4);
  const Value written = GENERATE(false, true) ? Value(Slab{tail}) : Value(tail);
  Fails(Try("aten::sub_.Tensor", {written, Slab{*Slice(a, 0, 0, 4)}}), {"single memory location"});
  Do("aten::sub_.Tensor", {written, Slab{tail}});
  CHECK(ValuesOf(a) == Floats{0, 1, 2, 3, 4});  // The kernel, which writes nothing, took that one.
}

TEST_CASE_METHOD(Torch, "a composite op reaches the kernels of its parts") {
  int calls = 0;
  Ok(runtime->AddKernel("aten::addmm", [&](KernelCall&) -> absl::StatusOr<Values> {
    ++calls;
    return Values{Host({1, 2}, {7, 8})};
  }));
  CHECK(Get(Op("aten::linear", {Iota({1, 3}), Iota({2, 3}), Iota({2})})) == Floats{7, 8});
  CHECK(calls == 1);
}

TEST_CASE_METHOD(Torch, "results are made where the caller wants them") {
  if (GENERATE(false, true)) Ok(runtime->AddKernel("aten::neg", Negation()));
  const DenseHostTensor place = Host({2}, {9, 9});
  const DenseHostTensor x = Host({2}, {1, 2});
  const Results negated = runtime->Execute("aten::neg", {x}, {{kInto, place}});
  CHECK(Get(negated[0]) == Floats{-1, -2});
  CHECK(ValuesOf(place) == Floats{-1, -2});
  CHECK(Copies() == 0);

  Fails(Try("aten::neg", {Iota({GENERATE(1, 3)})}, {{kInto, place}}), {"aten::neg", "[2]"});
  Fails(Try("aten::neg", {Host<double>({2}, {1, 2})}, {{kInto, place}}), {"aten::neg"});
  CHECK(ValuesOf(place) == Floats{-1, -2});
}

TEST_CASE_METHOD(Torch, "a result that cannot be made in its place is copied there") {
  const DenseHostTensor x = Iota({2, 2});
  Do("aten::t", {x}, {{kInto, x}});
  CHECK(ValuesOf(x) == Floats{0, 2, 1, 3});
  CHECK(Copies(CopyReason::kInto) != 0);
}

TEST_CASE("verify names a kernel's worst element, and goes on with PyTorch's result") {
  const Torch torch({.verify = true});
  Ok(torch.runtime->AddKernel("aten::neg", Negation(0.5)));
  CHECK(torch.Get(torch.Op("aten::neg", {Iota({2, 2})})) == Floats{0, -1, -2, -3});
  const Report report = torch.runtime->report();
  REQUIRE(report.mismatches.size() == 1);
  const Report::Mismatch& found = report.mismatches[0];
  CHECK((found.op == "aten::neg" && found.signature == "self=float32[2,2]"));
  CHECK((found.element == Ints{1, 1} && found.expected == -3 && found.error == 0.5));
}

TEST_CASE("a tolerance lets a kernel pass, and force_fallback passes over it") {
  const Torch lenient({.verify = true, .tolerances = {{DType::kFloat32, {.absolute = 1}}}});
  const Torch forced({.force_fallback = {"aten::ne*"}});
  for (const Torch* torch : {&lenient, &forced}) {
    Ok(torch->runtime->AddKernel("aten::neg", Negation(0.5)));
    CHECK(torch->Get(torch->Op("aten::neg", {Iota({2})})) == Floats{0, -1});
    CHECK(torch->runtime->report().mismatches.empty());
  }
  CHECK(RowOf(*lenient.runtime, "aten::neg").verified_calls == 1);
  CHECK(RowOf(*forced.runtime, "aten::neg").fallback_calls == 1);
}

TEST_CASE_METHOD(Torch, "the report keeps an op's commonest signatures, and few others") {
  for (int64_t size = 2; size < 500; ++size) {
    Do("aten::neg", {Iota({size})});
    Do("aten::neg", {Iota({1})});
  }
  const Report::Op row = RowOf(*runtime, "aten::neg");
  CHECK(row.signatures.size() <= 64);
  CHECK((row.signatures[0].signature == "self=float32[1]" && row.signatures[0].count == 498));
}

}  // namespace
}  // namespace gangway::test
