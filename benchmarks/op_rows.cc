// Small bound ops of each kind, on tensors that have crossed before, beside the bare ATen call.
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>

#include <memory>

#include "rows.h"

namespace gangway::bench {
namespace {

// The same three 4 x 4 tensors, for either side.
template <typename Tensor>
struct Operands {
  Tensor a;
  Tensor b;
  Tensor out;
};

DenseHostTensor Square(float value) {
  return Must(DenseHostTensor::FromValues<float>({4, 4}, std::vector<float>(16, value)));
}

struct OpCall {
  const char* op;
  std::vector<Value> args;
  std::vector<Attr> fixed;
  std::vector<Attr> named;
};

// The first calls of the two sides must agree in full. After that, neither reads its result.
template <typename Peer>
Row OpRow(const char* name, OpCall (*make)(const Operands<TensorHandle>&), Peer peer) {
  return {name, "the bare ATen call", [=]() -> Contest {
            const std::shared_ptr<Runtime> runtime = Must(Runtime::Create());
            Must(runtime->LoadPlugin("torch"));
            const OpCall call = make({Square(5), Square(2), Square(0)});
            const BoundOp op = Must(runtime->Bind(call.op, call.fixed));
            const Operands<at::Tensor> theirs = {at::full({4, 4}, 5.0), at::full({4, 4}, 2.0),
                                                 at::full({4, 4}, 0.0)};

            const auto first = Must(runtime->Get<DenseHostTensor>(op(call.args, call.named)[0]));
            std::vector<float> values = Must(first.ToVector<float>());
            const at::IntArrayRef shape(first.shape().data(), first.shape().size());
            Expect(at::from_blob(values.data(), shape).equal(peer(theirs)), "a wrong result");
            return {[runtime, op, call] { Must(op.Sync(call.args, call.named).status()); },
                    [theirs, peer] { Expect(peer(theirs).defined(), "no result"); }};
          }};
}

using Ours = const Operands<TensorHandle>&;
using Theirs = const Operands<at::Tensor>&;

}  // namespace

std::vector<Row> OpRows() {
  return {
      OpRow(
          "op_in_place", [](Ours x) { return OpCall{"aten::sub_.Tensor", {x.a, x.b}}; },
          [](Theirs x) -> const at::Tensor& { return x.a.sub_(x.b); }),
      OpRow(
          "op_out",
          [](Ours x) { return OpCall{"aten::sub.out", {x.a, x.b}, {}, {{"out", x.out}}}; },
          [](Theirs x) -> const at::Tensor& {
            return at::sub_out(const_cast<at::Tensor&>(x.out), x.a, x.b);
          }),
      OpRow(
          "op_view", [](Ours x) { return OpCall{"aten::t", std::vector<Value>(1, x.a)}; },
          [](Theirs x) { return x.a.t(); }),
      OpRow(
          "op_list", [](Ours x) { return OpCall{"aten::cat", {Value{x.a, x.b}, 0}}; },
          [](Theirs x) { return at::cat({x.a, x.b}, 0); }),
      OpRow(
          "op_attributes",
          [](Ours x) {
            return OpCall{"aten::sum.dim_IntList",
                          std::vector<Value>(1, x.a),
                          {{"dim", Value::List{1}}, {"keepdim", true}}};
          },
          [](Theirs x) { return at::sum(x.a, {1}, /*keepdim=*/true); }),
  };
}

}  // namespace gangway::bench
