// A kind of device of the embedder's, in each form: opaque or shared, and with a queue or without.
#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "fake_device.h"
#include "gangway/conversion_check.h"
#include "traces.h"

namespace gangway::test {
namespace {

FakeDevice::Traits EachMode() {
  const bool shared = GENERATE(false, true);
  const bool queued = GENERATE(false, true);
  UNSCOPED_INFO("shared: " << shared << ", queued: " << queued);
  return {shared, queued};
}

struct WithNpu {
  explicit WithNpu(FakeDevice::Traits traits = EachMode(), RuntimeOptions options = {})
      : fake(traits),
        runtime(MakeRuntime({"reference"}, std::move(options))),
        npu(Ok(runtime->AddDevice(fake.Kind()))) {}
  WithNpu(const WithNpu&) = delete;
  WithNpu& operator=(const WithNpu&) = delete;
  ~WithNpu() {
    runtime.reset();
    CHECK(fake.live() == 0);
    CHECK(fake.misuses == 0);
  }

  void AddKernels() {
    Ok(runtime->AddKernel("ref.Add", fake.Add(), {.device = "npu"}));
    Ok(runtime->AddKernel("ref.AddInPlace", fake.Add(), {.device = "npu"}));
  }
  TensorHandle Put(const DenseHostTensor& tensor) const {
    return Ok(runtime->Get(tensor, "dense_device", {.device = npu, .copy = CopyPolicy::kAlways}));
  }
  TensorHandle Run(std::string_view op, absl::Span<const Value> args) const {
    return runtime->Execute(op, args)[0];
  }

  FakeDevice fake;
  std::unique_ptr<Runtime> runtime;
  const Device npu;
};

TEST_CASE_METHOD(WithNpu, "an added device has a name, and tensors go to it and come back") {
  CHECK(npu.ToString() == "npu:0");
  CHECK(Ok(runtime->FindDevice("npu")) == npu);
  CHECK(runtime->ListDevices() == std::vector{Device::Cpu(), npu, Device::Of("npu", 1)});
  Fails(runtime->FindDevice("npu:2"), {"npu:1"});
  Fails(runtime->Get(Iota({2}), "dense_device", {.device = Device::Of("tpu")}),
        {"there is no tpu:0", "AddDevice"});

  const TensorHandle x = Put(Ok(DenseHostTensor::Create(Iota({6}).buffer(), DType::kFloat32,
                                                        Ok(Layout::Strided({3, 2}, {1, 3})))));
  CHECK(Ok(x.Await()).device() == npu);
  const TensorHandle other = runtime->Convert(x, "dense_device", {.device = Device::Of("npu", 1)});
  CHECK(Ok(other.Await()).device().ordinal() == 1);
  CHECK(Read(*runtime, other) == Floats{0, 3, 1, 4, 2, 5});
  CHECK(Read(*runtime, Put(Iota({0}))).empty());
}

TEST_CASE("a kind of device that is incomplete, misnamed or there already is refused") {
  WithNpu with({});
  const auto add = [&](auto change) {
    DeviceKind kind = with.fake.Kind();
    kind.name = "tpu";
    change(kind);
    return with.runtime->AddDevice(std::move(kind));
  };
  Fails(add([](DeviceKind& kind) { kind.name = "npu"; }), {"npu", "already"});
  Fails(add([](DeviceKind& kind) { kind.name = "cuda"; }), {"Gangway's own"});
  Fails(add([](DeviceKind& kind) { kind.name = "a:b"; }), {"lower-case"});
  Fails(add([](DeviceKind& kind) { kind.count = 0; }), {"count"});
  Fails(add([](DeviceKind& kind) { kind.copy_out = nullptr; }), {"lacks copy_out"});
  Fails(add([](DeviceKind& kind) { kind.queue.emplace(); }), {"lacks record, is_done"});
  Fails(with.runtime->AddKernel("ref.Add", with.fake.Add(), {.device = "tpu"}), {"tpu", "npu"});
}

TEST_CASE_METHOD(WithNpu, "a chain of fallback ops crosses once, and a weight once") {
  AddKernels();
  const TensorHandle weight = Put(Host({4}, {1, 1, 1, 1}));
  const TensorHandle x = Put(Iota({4}));
  runtime->ResetReport();
  fake.bytes_in = 0;
  for (int round = 1; round <= 2; ++round) {
    TensorHandle y = Run("ref.Add", {x, weight});
    for (int i = 0; i < 10; ++i) y = Run("ref.Affine", {y, 2.0});
    Ok(Run("ref.Sum", {weight}).Await());
    y = Run("ref.Add", {y, weight});
    CHECK(Ok(y.Await()).device() == npu);
    Ok(runtime->Synchronize());
    CHECK(fake.bytes_in == (fake.traits.shared ? 0U : round * 16U));
  }
  CHECK(fake.bytes_out == (fake.traits.shared ? 0U : 3 * 16U));
  const Report report = runtime->report();
  CHECK(report.native_ops == 4);
  CHECK(std::ranges::find(report.ops, "ref.Affine", &Report::Op::name)->host_placed_calls == 2);
  // The plugin makes its results in the host's memory, so each chain's is copied in either case.
  CHECK(report.bytes_copied == 2 * 16 + fake.bytes_out);
}

TEST_CASE_METHOD(WithNpu, "any mix of kernels, views and writes gives the host's results") {
  AddKernels();
  const auto program = [&](unsigned seed, bool on_device) {
    std::mt19937 random(seed);
    std::vector<TensorHandle> all(3);
    for (TensorHandle& each : all) each = on_device ? Put(Iota({2, 2})) : Iota({2, 2});
    for (int step = 0; step < 14; ++step) {
      const TensorHandle a = all[random() % all.size()];
      const TensorHandle b = all[random() % all.size()];
      const auto choice = random() % 5;
      if (choice == 0) all.push_back(Run("ref.Add", {a, b}));
      if (choice == 1) all.push_back(Run("ref.Transpose", {a}));
      if (choice == 2) all.push_back(Run("ref.Identity", {a}));
      if (choice >= 3) (void)Run("ref.AddInPlace", {a, Run("ref.Add", {b, b})});
    }
    std::vector<Floats> values(all.size());
    for (size_t i = 0; i < all.size(); ++i) values[i] = Read(*runtime, all[i]);
    return values;
  };
  for (unsigned seed = 0; seed < 25; ++seed) {
    CAPTURE(seed);
    CHECK(program(seed, true) == program(seed, false));
  }
  Ok(runtime->Synchronize());
}

TEST_CASE_METHOD(WithNpu, "a view of a device's tensor stays there, and moves no bytes") {
  const TensorHandle view = Run("ref.Transpose", {Put(Iota({2, 3}))});
  CHECK(Ok(view.Await()).device() == npu);
  CHECK(fake.bytes_out == 0);
}

TEST_CASE_METHOD(WithNpu, "a full device gets back the memory that waits for its work") {
  AddKernels();
  const TensorHandle one = Put(Host({1}, {1}));
  fake.most_blocks = 3;
  TensorHandle sum = one;
  for (int i = 0; i < 20; ++i)
    sum = *Ok(runtime->ExecuteSync("ref.Add", {sum, one}))[0].As<TensorHandle>();
  CHECK(Read(*runtime, sum) == Floats{21});
  fake.most_blocks = 0;
  Fails(runtime->ExecuteSync("ref.Add", {sum, one}), {"npu:0", "out of memory"});
}

TEST_CASE("kernels are queued only so far ahead of the device") {
  WithNpu with({.queued = true}, {.max_pending_bytes = 64});
  with.AddKernels();
  const TensorHandle x = with.Put(Iota({4}));
  std::vector<TensorHandle> sums(12);  // Nothing is freed, so nothing else waits.
  for (TensorHandle& sum : sums)
    sum = *Ok(with.runtime->ExecuteSync("ref.Add", {x, x}))[0].As<TensorHandle>();
  CHECK(with.fake.queued() <= 6);
}

TEST_CASE("the policy holds for an added device") {
  const FakeDevice::Traits traits = EachMode();
  const auto sum_of_result = [&](const Policy& policy) {
    WithNpu with(traits, {.policy = policy});
    with.AddKernels();
    const TensorHandle x = with.Put(Iota({2}));
    return with.Run("ref.Sum", {with.Run("ref.Add", {x, x})}).Await().status();
  };
  Fails(sum_of_result({.allow_host_placement = false}), {"ref.Sum", "npu:0"});
  CHECK(sum_of_result({.allow_host_syncs = false}).ok() == !traits.queued);

  WithNpu with(traits);
  const Values args = {with.Put(Iota({2}))};
  CHECK(with.runtime->ExecuteSync("ref.Sum", args, {}, {.copy = CopyPolicy::kNever}).ok() ==
        traits.shared);
}

TEST_CASE("verify finds a device's wrong kernel, and goes on with the right values") {
  WithNpu with(EachMode(), {.verify = true});
  Ok(with.runtime->AddKernel("ref.Add", with.fake.Add(), {.device = "npu"}));
  Ok(with.runtime->AddKernel("ref.AddInPlace", with.fake.Add(0.5), {.device = "npu"}));
  const TensorHandle x = with.Put(Iota({2}));
  (void)with.Run("ref.AddInPlace", {x, with.Run("ref.Add", {x, x})});
  CHECK(Read(*with.runtime, x) == Floats{0, 3});
  const Report report = with.runtime->report();
  REQUIRE(report.mismatches.size() == 1);
  CHECK(report.mismatches[0].op == "ref.AddInPlace");
  CHECK(report.mismatches[0].signature.find("on npu:0") != std::string::npos);
}

TEST_CASE("the trace shows what moves to a mirror") {
  const TraceFile trace;
  WithNpu with({}, {.trace_path = trace.path});
  Ok(with.runtime->ExecuteSync("ref.Sum", {with.Put(Iota({2}))}));
  Ok(with.runtime->Synchronize());
  CHECK(trace.Find("copy", "to_mirror").args.at("device") == "npu:0");
}

TEST_CASE_METHOD(WithNpu, "a tensor on an added device goes out by DLPack and comes back") {
  AddKernels();
  const TensorHandle x = Put(Iota({2}));
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(Run("ref.Add", {x, x})));
  const TensorHandle back = Ok(runtime->FromDLPack(exported));
  CHECK(Ok(back.Await()).device() == npu);
  (void)Run("ref.AddInPlace", {back, x});
  CHECK(Read(*runtime, Run("ref.Sum", {back})) == Floats{3});
}

struct NpuMatrix {
  static constexpr std::string_view kTypeName = "npu_matrix";
  DType dtype() const { return memory.dtype(); }
  Dims shape() const { return memory.shape(); }
  Device device() const { return memory.device(); }
  std::vector<DenseTensor> buffers() const { return {memory}; }

  DenseDeviceTensor memory;
};

TEST_CASE_METHOD(WithNpu, "a user's type on the device is checked, and written in place") {
  Registry& registry = runtime->registry();
  Ok(registry.AddType<NpuMatrix>(
      {.memory_kinds = {MemoryKind::kDevice, MemoryKind::kManaged}, .devices = {{npu}}}));
  Ok(registry.Add(
      "to_matrix", Cost::kShare,
      [](const DenseDeviceTensor& x, const ConversionContext&) { return NpuMatrix{x}; }));
  Ok(registry.Add("from_matrix", Cost::kShare,
                  [](const NpuMatrix& x, const ConversionContext&) { return x.memory; }));
  for (const char* name : {"to_matrix", "from_matrix", "host_to_device", "device_to_host"}) {
    const ConversionCheck check =
        Ok(CheckConversion(*runtime, name, {.dtypes = {DType::kFloat32}}));
    INFO(check.ToString());
    CHECK(std::ranges::count(check.properties, ConversionCheck::Outcome::kPassed,
                             &ConversionCheck::Property::outcome) >= 4);
    CHECK(!check.failed());
  }
  const TensorHandle matrix = Ok(runtime->Get(Iota({2}), "npu_matrix"));
  (void)Run("ref.AddInPlace", {matrix, Iota({2})});
  AddKernels();
  (void)Run("ref.AddInPlace", {matrix, Iota({2})});
  CHECK(Read(*runtime, matrix) == Floats{0, 3});
}

TEST_CASE("each of a device's calls can fail: there is an error or the right values, and no leak") {
  const FakeDevice::Traits traits = EachMode();
  int failures = 0;
  for (int call = 0;; ++call) {
    CAPTURE(call);
    WithNpu with(traits, {.on_error = [](const absl::Status&) {}});
    with.AddKernels();
    with.fake.calls_until_failure = call;
    const TensorHandle x = with.runtime->Convert(Iota({2, 2}), "dense_device");
    const TensorHandle y = with.Run("ref.Add", {x, x});
    (void)with.Run("ref.AddInPlace", {with.Run("ref.Transpose", {y}), x});
    (void)with.Run("ref.AddInPlace", {y, x});
    const TensorHandle z = with.Run("ref.Add", {with.Run("ref.Affine", {y, 2.0}), x});
    const auto result = with.runtime->Get<DenseHostTensor>(z);
    if (with.runtime->Synchronize().ok() && result.ok()) {
      CHECK(Ok(result->ToVector<float>()) == Floats{0, 11, 16, 27});
    } else {
      ++failures;
      if (!result.ok()) Fails(result, {"as planned"});
    }
    if (with.fake.calls_until_failure >= 0) break;
  }
  CHECK(failures > 3);
}

}  // namespace
}  // namespace gangway::test
