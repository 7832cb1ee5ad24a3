// ATen ops on tensors of the simulated GPUs, which PyTorch cannot reach: none changes its device.
#include "gangway/simulator.h"
#include "tests/bridge/torch/fixture.h"

namespace gangway::test {
namespace {

constexpr Device kGpu0 = Device::Gpu(0);
constexpr Device kGpu1 = Device::Gpu(1);

struct TorchAndGpus : Torch {
  TorchAndGpus() : Torch({.gpu = Ok(Gpu::Open({.driver = "simulated"}))}) {
    Ok(runtime->LoadPlugin("reference"));
  }
  TorchAndGpus(const TorchAndGpus&) = delete;
  TorchAndGpus& operator=(const TorchAndGpus&) = delete;
  ~TorchAndGpus() {  // NOLINT(bugprone-exception-escape): CHECK reports, and does not throw.
    CHECK(runtime->Synchronize().ok());
    for (gw_sim_report report; gw_sim_take_report(&report);) FAIL_CHECK(report.message);
  }

  // Runs the test with GPU tensors in Gangway's memory, and again with a legacy runtime's.
  TensorHandle On(Device device, const DenseHostTensor& values) const {
    if (!device.is_gpu()) return values;
    const TensorHandle tensor = Ok(runtime->Get<DenseGpuTensor>(values, {.device = device}));
    return in_legacy ? Op("ref.Affine", {tensor}) : tensor;
  }
  static std::string DeviceOf(const TensorHandle& tensor) {
    return Ok(tensor.Await()).device().ToString();
  }

  const bool in_legacy = GENERATE(false, true);
};

TEST_CASE_METHOD(TorchAndGpus, "a write that runs on the host is copied back to the GPU") {
  const TensorHandle x = On(kGpu1, Iota({2, 2}));
  const TensorHandle transposed = Op("ref.Transpose", {x});
  const TensorHandle result = Op("aten::cumsum_", {transposed, 0});
  CHECK(Get(x) == Floats{0, 1, 2, 5});
  Do("aten::neg.out", {Iota({2, 2})}, {{"out", x}});
  CHECK(Get(result) == Floats{0, -2, -1, -3});
  for (const TensorHandle& tensor : {x, transposed, result}) CHECK(DeviceOf(tensor) == "gpu:1");
  CHECK(Copies(CopyReason::kNoDeviceKernel) != 0);
  CHECK(Copies(CopyReason::kWriteBack) != 0);
}

TEST_CASE_METHOD(TorchAndGpus, "a large write is copied back through a transposed view") {
  const TensorHandle x = On(kGpu0, Iota({70, 90}));
  const TensorHandle on_host = Iota({70, 90});
  for (const TensorHandle& base : {x, on_host})
    Do("aten::cumsum_", {Op("ref.Transpose", {base}), 0});
  CHECK(Get(x) == Get(on_host));
}

TEST_CASE_METHOD(TorchAndGpus, "a host tensor that a GPU op writes stays on the host") {
  const DenseHostTensor memory = Iota({2});
  const TensorHandle x = memory;
  Do(GENERATE("ref.AddInPlace", "aten::add_.Tensor"), {x, On(kGpu0, Host({2}, {10, 10}))});
  CHECK(DeviceOf(x) == "cpu:0");
  CHECK(ValuesOf(memory) == Floats{10, 11});
}

TEST_CASE_METHOD(TorchAndGpus,
                 "rebinding a tensor across devices is refused, and leaves it alone") {
  const auto [own, other] = GENERATE(
      table<Device, Device>({{kGpu0, Device::Cpu()}, {Device::Cpu(), kGpu0}, {kGpu0, kGpu1}}));
  CAPTURE(own.ToString(), other.ToString());
  const TensorHandle x = On(own, Iota({2}));
  const TensorHandle source = On(other, Host({2}, {8, 9}));
  Fails(Try("aten::set_.source_Tensor", {x, source}), {"aten::set_"});
  Fails(Try("aten::set_data", {x, source}), {"aten::set_data"});
  CHECK(DeviceOf(x) == own.ToString());
  CHECK(Get(x) == Floats{0, 1});
  CHECK(Get(source) == Floats{8, 9});
}

TEST_CASE_METHOD(Torch,
                 "rebinding a host tensor to a meta tensor is refused, and leaves it alone") {
  const TensorHandle x = From(EachOrigin(), Iota({2}));
  const TensorHandle meta = Op("aten::ones", {{3}}, {{"device", "meta"}});
  Fails(Try("aten::set_.source_Tensor", {x, meta}), {"aten::set_"});
  CHECK(Get(x) == Floats{0, 1});
}

TEST_CASE_METHOD(TorchAndGpus, "out= stays on its device when inputs from another resize it") {
  const auto [own, other] = GENERATE(
      table<Device, Device>({{kGpu0, Device::Cpu()}, {Device::Cpu(), kGpu0}, {kGpu0, kGpu1}}));
  const TensorHandle out = On(own, Iota({0}));
  const TensorHandle result = Op("aten::neg.out", {On(other, Iota({3}))}, {{"out", out}});
  for (const TensorHandle& tensor : {out, result}) {
    CHECK(DeviceOf(tensor) == own.ToString());
    CHECK(Get(tensor) == Floats{0, -1, -2});
  }
}

TEST_CASE_METHOD(TorchAndGpus, "a resized out= that had to be copied still writes its base") {
  const TensorHandle base = On(kGpu0, Iota({4}));
  const TensorHandle out = Slice(Ok(runtime->Get<DenseGpuTensor>(base)), 0, 0, 0);
  const auto [size, expected] =
      GENERATE(table<int64_t, Floats>({{3, {0, -1, -2, 3}}, {5, {0, -1, -2, -3}}}));
  Do("aten::neg.out", {Iota({size})}, {{"out", out}});
  CHECK(Get(out) == Get(Op("aten::neg", {Iota({size})})));
  CHECK(Get(base) == expected);
  CHECK(DeviceOf(out) == "gpu:0");
}

TEST_CASE_METHOD(TorchAndGpus, "a view that would be of a host copy is an error") {
  const TensorHandle x = On(kGpu0, Iota({2, 2}));
  Fails(Try("aten::t", {x}), {"aten::t", "view", "gpu:0"});
  Fails(Try("aten::t_", {x}), {"aten::t_", "view", "gpu:0"});
  CHECK(Get(x) == Floats{0, 1, 2, 3});
}

TEST_CASE_METHOD(TorchAndGpus, "native views call no driver, and stay on their base's buffer") {
  const auto base = Ok(runtime->Get<DenseGpuTensor>(On(kGpu1, Iota({2, 3}))));
  Do("ref.Affine", {On(kGpu0, Iota({1}))});
  Ok(runtime->Synchronize());
  const uint64_t calls = gw_sim_call_count(nullptr);
  const std::pair<DenseGpuTensor, Floats> views[] = {
      {Ok(Reshape(base, {6})), {0, 1, 2, 3, 4, 5}},
      {Ok(Slice(base, 1, 1, 2)), {1, 2, 4, 5}},
      {Ok(Permute(base, {1, 0})), {0, 3, 1, 4, 2, 5}},
      {Ok(Broadcast(Ok(Slice(base, 0, 1, 1)), {2, 3})), {3, 4, 5, 3, 4, 5}},
      {Ok(Unfold(base, 1, 2, 1)), {0, 1, 1, 2, 3, 4, 4, 5}},
  };
  CHECK(gw_sim_call_count(nullptr) == calls);
  for (const auto& [view, values] : views) {
    CHECK((view.buffer() == base.buffer() && view.device() == kGpu1));
    CHECK(Get(Op("aten::clone", {view})) == values);
  }
}

TEST_CASE_METHOD(TorchAndGpus, "the native kernels run on the GPU with no copy and no host wait") {
  const TensorHandle x = On(kGpu1, Host({3}, {-2, 1, 3}));
  const TensorHandle y = On(kGpu1, Host({3}, {1, -4, 2}));
  Ok(runtime->Synchronize());
  runtime->ResetReport();
  const TensorHandle pure =
      Op("aten::relu", {Op("aten::mul.Tensor", {Op("aten::add.Tensor", {x, y}), y})});
  Do("aten::relu_", {Op("aten::mul_.Tensor", {Op("aten::add_.Tensor", {x, y}), y})});
  CHECK((DeviceOf(pure) == "gpu:1" && DeviceOf(x) == "gpu:1"));
  CHECK(runtime->report().native_ops == 6);
  CHECK(runtime->report().host_syncs == 0);
  CHECK(Copies() == 0);
  CHECK(Get(pure) == Floats{0, 12, 10});
  CHECK(Get(x) == Floats{0, 12, 10});
}

}  // namespace
}  // namespace gangway::test
