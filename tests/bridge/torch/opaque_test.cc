// Opaque tensors share memory with the dense ones that they are made of, such as sparse indices.
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

constexpr const char* kMakeSparse = "aten::sparse_coo_tensor.indices_size";

TEST_CASE_METHOD(Torch, "a variable does not take over a sparse tensor's indices") {
  const auto [make, part] = GENERATE(table<const char*, const char*>(
      {{"aten::to_sparse", "aten::indices"}, {"aten::to_sparse_csr", "aten::col_indices"}}));
  const TensorHandle sparse = Op(make, {Host({1, 4}, {5, 6, 0, 0})});
  const Variable variable(DType::kInt64);
  CHECK(Assign(variable, Op(part, {sparse})) == "assign_allocate");
  const TensorHandle read = runtime->Read(variable);
  const Ints before = Read<int64_t>(*runtime, read);
  Do("aten::zero_", {Op(part, {sparse})});
  CHECK(Read<int64_t>(*runtime, read) == before);
}

TEST_CASE_METHOD(Torch, "a variable does not take over a quantised tensor's scales") {
  TensorHandle scales = Op("aten::clone", {Host<double>({2}, {1, 1})});
  const TensorHandle quantised =
      Op("aten::quantize_per_channel",
         {Host({2}, {3, 4}), scales, Host<int64_t>({2}, {0, 0}), 0, "qint8"});
  const Variable variable(DType::kFloat64);
  const std::string path = Assign(variable, std::move(scales));
  CHECK(path == "assign_allocate");
  const TensorHandle tens = Host<double>({2}, {10, 10});
  Assign(variable, tens);
  CHECK(Get(Op("aten::dequantize.self", {quantised})) == Floats{3, 4});
}

TEST_CASE_METHOD(Torch, "a write to a sparse tensor's indices shows in every tensor of them") {
  const TensorHandle sparse = Op("aten::to_sparse", {Host({3}, {1, 1, 0})});
  const TensorHandle reversed = Slice(Dense(Op("aten::indices", {sparse})), 1, 1, 2, -1);
  CHECK(Read<int64_t>(*runtime, Op("aten::clone", {reversed})) == Ints{1, 0});
  Do("aten::add_.Scalar", {Op("aten::indices", {sparse}), 1});
  CHECK(Read<int64_t>(*runtime, Op("aten::clone", {reversed})) == Ints{2, 1});
}

TEST_CASE("a sparse tensor is ordered with its indices") {
  const auto queue = std::make_shared<ManualQueue>();
  const Torch torch({.work_queue = queue});
  const TensorHandle indices = Host<int64_t>({1, 2}, {0, 1});
  const Value args[] = {indices, Host({2}, {1, 2}), {4}};
  const TensorHandle sparse =
      GENERATE(false, true)
          ? torch.Op(kMakeSparse, args)
          : *Ok(torch.runtime->ExecuteSync(kMakeSparse, args))[0].As<TensorHandle>();
  queue->Drain();
  const TensorHandle before = torch.Op("aten::to_dense", {sparse});
  torch.Op("aten::add_.Scalar", {indices, 2});
  const TensorHandle after = torch.Op("aten::to_dense", {sparse});
  queue->Drain();
  CHECK(torch.Get(before) == Floats{1, 2, 0, 0});
  CHECK(torch.Get(after) == Floats{0, 0, 1, 2});
}

TEST_CASE_METHOD(Torch, "a sparse tensor keeps the copy of an argument to itself") {
  const TensorHandle reversed = Slice(Iota({2}), 0, 1, 2, -1);
  Do("aten::sum", {reversed});
  const TensorHandle sparse = Op(kMakeSparse, {Host<int64_t>({1, 2}, {0, 1}), reversed, {2}});
  Do("aten::neg_", {sparse});
  CHECK(Get(Op("aten::to_dense", {sparse})) == Floats{-1, 0});
  CHECK(Get(Op("aten::clone", {reversed})) == Floats{1, 0});
}

TEST_CASE_METHOD(Torch, "a sparse tensor of read-only memory is not written") {
  const TensorHandle values = Releases().Lend(Iota({2}), 0, {.read_only = true});
  const TensorHandle sparse = Op(kMakeSparse, {Host<int64_t>({1, 2}, {0, 1}), values, {2}});
  Fails(Try("aten::neg_", {sparse}), {"aten::neg_", "read-only"});
  CHECK(Get(Op("aten::to_dense", {sparse})) == Floats{0, 1});
  CHECK(Get(Op("aten::to_dense", {Op("aten::neg_", {Op("aten::clone", {sparse})})})) ==
        Floats{0, -1});
}

}  // namespace
}  // namespace gangway::test
