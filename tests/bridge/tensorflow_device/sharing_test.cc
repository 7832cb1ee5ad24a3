// Device memory into real TensorFlow and out of it, and where tensors and ops end up.
#include <catch2/generators/catch_generators.hpp>
#include <optional>

#include "gangway/views.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "tests/bridge/tensorflow_device/fixture.h"

namespace gangway::test {
namespace {

const std::vector<int64_t> kDeviceShapes[] = {{2, 3}, {}, {2, 0}, {1, 1}};

TEST_CASE_METHOD(DeviceTest,
                 "a GPU tensor of any dtype is shared with TensorFlow, and released once") {
  const bool ours_goes_first = GENERATE(true, false);
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    for (const std::vector<int64_t>& shape : kDeviceShapes) {
      CAPTURE(Name(dtype), shape, ours_goes_first);
      const Releases releases;
      std::optional ours = Lend(Pattern(dtype, shape), releases);
      TfHandle theirs = Retain(InTensorFlow(*rt, *ours, {.copy = CopyPolicy::kNever}));
      CHECK(LabelOf(theirs.get()) == "GPU:0");
      if (ours->num_elements() != 0) CHECK(AddressOf(theirs.get()) == ours->data());
      CHECK(rt->report().bytes_shared == ours->size_bytes());

      ours_goes_first ? ours.reset() : theirs.reset();
      Ok(rt->Synchronize());
      CHECK(releases.count() == 0);
      CHECK(BytesOf(ours ? Fetch(*rt, *ours) : Seen(theirs.get())) ==
            BytesOf(Pattern(dtype, shape)));
      ours.reset();
      theirs.reset();
      Ok(rt->Synchronize());
      CHECK(releases.count() == 1);
    }
  }
}

TEST_CASE_METHOD(DeviceTest,
                 "TensorFlow's device memory of any dtype is shared, and released once") {
  const bool ours_goes_first = GENERATE(true, false);
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    for (const std::vector<int64_t>& shape : kDeviceShapes) {
      CAPTURE(Name(dtype), shape, ours_goes_first);
      const Releases releases;
      const DenseGpuTensor memory = Lend(Pattern(dtype, shape));
      std::optional theirs = Adopt(*rt, tf.Wrap(memory, releases.Owner(), "GPU:0"));
      std::optional ours = Ok(rt->Get<DenseGpuTensor>(*theirs, {.copy = CopyPolicy::kNever}));
      CHECK(ours->device() == gpu0);
      CHECK(ours->read_only());
      if (memory.num_elements() != 0) CHECK(ours->data() == memory.data());

      ours_goes_first ? ours.reset() : theirs.reset();
      Ok(rt->Synchronize());
      CHECK(releases.count() == 0);
      CHECK(BytesOf(Fetch(*rt, ours ? *ours : *theirs)) == BytesOf(Pattern(dtype, shape)));
      ours.reset();
      theirs.reset();
      Ok(rt->Synchronize());
      CHECK(releases.count() == 1);
    }
  }
}

TEST_CASE_METHOD(DeviceTest, "a GPU layout that TensorFlow cannot hold takes one copy on the GPU") {
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    const DenseHostTensor host = Pattern(dtype, {3, 1, 3});
    const DenseGpuTensor base = Lend(host);
    const auto check = [&](const char* name, CopyReason reason, const auto& make_view) {
      CAPTURE(Name(dtype), name);
      const DenseGpuTensor view = Ok(make_view(base));
      Fails(rt->Get(view, "tensorflow", {.copy = CopyPolicy::kNever}), {Name(reason)});
      const LegacyTensor copy = InTensorFlow(*rt, view);
      const Report report = rt->ResetReport();
      CHECK(CountCopies(report) == 1);
      CHECK(CountCopies(report, reason) == 1);
      CHECK(copy.device() == gpu0);
      CHECK(BytesOf(Seen(Borrow(copy))) == BytesOf(Ok(make_view(host))));
    };
    using enum CopyReason;
    check("transposed", kStrided, [](const auto& x) { return Permute(x, {2, 1, 0}); });
    check("broadcast", kStrided, [](const auto& x) { return Broadcast(x, {3, 2, 3}); });
    check("reversed", kStrided, [](const auto& x) { return Slice(x, 2, 2, 3, -1); });
    check("misaligned", kMisaligned, [](const auto& x) { return Slice(x, 0, 1, 2); });
  }
}

TEST_CASE_METHOD(DeviceTest, "a TensorFlow host tensor reaches a GPU by a share and one upload") {
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    CAPTURE(Name(dtype));
    const Releases releases;
    const DenseHostTensor source = Pattern(dtype, {5});
    rt->ResetReport();
    const auto uploaded = Ok(
        rt->Get<DenseGpuTensor>(Adopt(*rt, tf.Wrap(source, releases.Owner())), {.device = gpu1}));
    Ok(rt->Synchronize());
    CHECK(releases.count() == 1);
    CHECK(rt->report().bytes_shared == source.size_bytes());
    CHECK(CountCopies(rt->report()) == 1);
    CHECK(CountCopies(rt->report(), CopyReason::kOtherDevice) == 1);
    CHECK(Locate(uploaded) == gpu1);
    CHECK(BytesOf(Fetch(*rt, uploaded)) == BytesOf(source));
  }
}

TEST_CASE_METHOD(DeviceTest, "a result reports where its bytes are, and is on the GPU if asked") {
  const std::string mode = GENERATE("eager", "function", "the embedder's eager", "device-backed");
  for (const auto& [dtype, tf_type] : kTensorFlowDTypes) {
    CAPTURE(Name(dtype), mode);
    // This device has no float8 kernels. Gangway runs such an op on the host; TensorFlow refuses.
    const bool computed = mode != "device-backed";
    const bool host_placed = computed && Name(dtype).starts_with("float8");
    if (host_placed && mode == "the embedder's eager") continue;
    const DenseHostTensor source = Pattern(dtype, {4});
    const DenseGpuTensor memory = Lend(source);
    TensorHandle result;
    if (mode == "eager") {
      result = rt->Execute("tf.Identity", {memory})[0];
    } else if (mode == "function") {
      const std::string name = "identity_" + std::string(Name(dtype));
      tf.AddFunction(name.c_str(), {dtype}, {{"Identity", {0}}}, {1});
      result = rt->Execute("tf." + name, {memory})[0];
    } else if (mode == "device-backed") {  // as after XLA
      result = Adopt(*rt, tf.Wrap(memory, nullptr, "GPU:0"));
    } else {
      result = Adopt(*rt, tf.Run("Identity", {tf.Wrap(memory, nullptr, "GPU:0").get()}, "GPU:0"));
    }
    const LegacyTensor theirs = InTensorFlow(*rt, result);
    const bool host_resident = computed && dtype == DType::kInt32;
    const bool on_host = host_placed || host_resident;
    CHECK(LabelOf(Borrow(theirs)) == (host_placed ? "CPU:0" : "GPU:0"));
    CHECK(theirs.device() == (on_host ? Device::Cpu() : gpu0));

    rt->ResetReport();
    const auto ours = Ok(rt->Get<DenseGpuTensor>(result, {.device = gpu0}));
    CHECK(Locate(ours) == gpu0);
    CHECK((ours.data() == memory.data()) == !on_host);
    CHECK(CountCopies(rt->report()) == (on_host ? 1 : 0));
    CHECK(CountCopies(rt->report(), CopyReason::kHostResident) == (host_resident ? 1 : 0));
    CHECK(BytesOf(Fetch(*rt, ours)) == BytesOf(source));
    if (!host_resident) continue;
    CHECK(Fetch(*rt, result).data() == AddressOf(Borrow(theirs)));
    Fails(rt->Get<DenseGpuTensor>(theirs, {.device = gpu0, .copy = CopyPolicy::kNever}),
          {"int32[4] on cpu:0", "host-resident"});
  }
}

TEST_CASE_METHOD(DeviceTest,
                 "a device tensor sent to TensorFlow and straight back keeps its pointer") {
  const DType dtype = GENERATE(DType::kInt32, DType::kFloat32);
  const DenseGpuTensor original = Lend(Pattern(dtype, {4}));
  DenseGpuTensor back = original;
  for (int trip = 0; trip < 3; ++trip) {
    const LegacyTensor theirs = InTensorFlow(*rt, back);
    CHECK(theirs.device() == gpu0);
    back = Ok(rt->Get<DenseGpuTensor>(theirs, {.device = gpu0}));
  }
  CHECK(back.data() == original.data());
  CHECK(back.buffer()->allocation() == original.buffer()->allocation());
  CHECK(CountCopies(rt->report()) == 0);
}

TEST_CASE_METHOD(DeviceTest,
                 "an argument that a GPU kernel takes on the host is downloaded openly") {
  const TensorHandle x = Lend(Host<int32_t>({2}, {1, 2}));
  Fails(Connect({.allow_copies = false})->ExecuteSync("tf.AddV2", {x, x}),
        {"tf.AddV2", "int32[2]"});
  CHECK(Read<int32_t>(*rt, rt->Execute("tf.AddV2", {x, x})[0]) == std::vector<int32_t>{2, 4});
  CHECK(rt->report().bytes_copied == 8);
  CHECK(OpIn(rt->report(), "tf.AddV2").host_placed_calls == 0);
}

TEST_CASE_METHOD(DeviceTest, "the shape of a GPU tensor is on the host, and takes no copy") {
  const TensorHandle shape = rt->Execute("tf.Shape", {Lend(Iota({2, 3}))})[0];
  CHECK(Ok(shape.Await()).device() == Device::Cpu());
  CHECK(Read<int32_t>(*rt, shape) == std::vector<int32_t>{2, 3});
  CHECK(CountCopies(rt->report()) == 0);
}

TEST_CASE_METHOD(DeviceTest, "a chain of ops with no GPU kernel crosses once each way") {
  const bool name_the_gpu = GENERATE(false, true);
  CAPTURE(name_the_gpu);
  tf.AddFunction("negate", {DType::kFloat32}, {{"Neg", {0}}}, {1});
  const CallOptions options = name_the_gpu ? CallOptions{.device = gpu0} : CallOptions{};
  const TensorHandle start = Upload(*rt, Iota({4}), gpu0);
  rt->ResetReport();
  TensorHandle x = start;
  for (const char* op : {"tf.Square", "tf.negate", "tf.Abs"})
    x = rt->Execute(op, {x}, {}, options)[0];
  x = rt->Execute("tf.Sub", {x, start})[0];
  CHECK(Ok(x.Await()).device() == Device::Cpu());
  x = rt->Execute("tf.AddV2", {x, start})[0];
  CHECK(Ok(x.Await()).device() == gpu0);

  const Report report = rt->report();
  CHECK(CountCopies(report) == 2);
  CHECK(CountCopies(report, CopyReason::kNoDeviceKernel) == 1);
  CHECK(OpIn(report, "tf.Square").bytes_copied == 16);
  CHECK(OpIn(report, "tf.Square").host_placed_calls == 1);
  CHECK(OpIn(report, "tf.AddV2").bytes_copied == 16);
  CHECK(Read(*rt, x) == Floats{0, 1, 4, 9});
}

TEST_CASE_METHOD(DeviceTest, "a policy can forbid running a GPU op on the host") {
  const auto strict = Connect({.allow_host_placement = false});
  const DenseGpuTensor x = Lend(Iota({2}));
  Fails(strict->ExecuteSync("tf.Neg", {x}), {"tf.Neg", "no GPU kernel", "allow_host_placement"});
  const DenseGpuTensor doubles = Lend(Host<double>({1}, {1}));
  Fails(strict->ExecuteSync("tf.AddV2", {doubles, doubles}), {"tf.AddV2", "float64"});
  CHECK(CountCopies(strict->report()) == 0);
  CHECK(Read(*strict, strict->Execute("tf.AddV2", {x, x})[0]) == Floats{0, 2});
  CHECK(Read(*strict, strict->Execute("tf.Neg", {x}, {}, {.device = Device::Cpu()})[0]) ==
        Floats{0, -1});
}

TEST_CASE_METHOD(DeviceTest, "TensorFlow's GPU names resolve to the CUDA device behind them") {
  const char* const full = "/job:localhost/replica:0/task:0/device:GPU:0";
  for (const char* name : {full, "/device:GPU:0", "GPU:0", "/GPU:0"}) {
    CAPTURE(name);
    CHECK(Ok(rt->FindDevice(name)) == gpu0);
  }
  CHECK(Ok(rt->FindDevice("GPU:1")) == gpu1);
  CHECK(Ok(rt->FindDevice("cuda:0")) == kGpu0);
  CHECK(Ok(rt->FindDevice("gpu:1")) == kGpu1);
  for (const char* name : {"GPU:2", "cuda:2", "/job:worker/replica:0/task:0/device:GPU:0"}) {
    Fails(rt->FindDevice(name), {name, full, "gpu:1"});
  }
}

TEST_CASE_METHOD(DeviceTest, "TensorFlow's own allocations are found on the right GPU") {
  for (const auto& [name, device] : {std::pair("GPU:0", gpu0), std::pair("GPU:1", gpu1)}) {
    CAPTURE(name);
    rt->ResetReport();
    const TensorHandle x = Adopt(*rt, tf.CopyTo(tf.Wrap(Iota({3})).get(), name));
    CHECK(Ok(x.Await()).device() == device);
    const TensorHandle sum = rt->Execute("tf.AddV2", {x, rt->Execute("tf.Mul", {x, x})[0]})[0];
    const LegacyTensor theirs = InTensorFlow(*rt, sum);
    const auto ours = Ok(rt->Get<DenseGpuTensor>(sum));
    CHECK(LabelOf(Borrow(theirs)) == name);
    CHECK(ours.data() == AddressOf(Borrow(theirs)));
    CHECK(ours.device() == device);
    CHECK(Locate(ours) == device);
    CHECK(CountCopies(rt->report()) == 0);
    CHECK(Read(*rt, sum) == Floats{0, 2, 6});
  }
}

TEST_CASE_METHOD(DeviceTest, "an argument on the other GPU is moved by one recorded copy") {
  const TensorHandle far = Upload(*rt, Iota({3}), gpu1);
  const TensorHandle doubled = rt->Execute("tf.AddV2", {far, far})[0];
  Ok(doubled.Await());
  const TensorHandle sum = rt->Execute("tf.AddV2", {Lend(Iota({3})), doubled})[0];
  CHECK(Ok(sum.Await()).device() == gpu0);
  CHECK(CountCopies(rt->report(), CopyReason::kOtherDevice) == 1);
  CHECK(Read(*rt, sum) == Floats{0, 3, 6});
}

TEST_CASE_METHOD(DeviceTest, "a resource variable on the GPU shares the tensor that it was given") {
  const DenseGpuTensor value = Lend(Iota({3}));
  const TensorHandle variable = NewResource(*rt, value, {.device = gpu0});
  CHECK(Ok(variable.Await()).device() == gpu0);
  const auto read = Ok(rt->Get<DenseGpuTensor>(ReadResource(*rt, variable)));
  CHECK(read.data() == value.data());
  CHECK(CountCopies(rt->report()) == 0);
  for (const char* op : {"tf.AssignAddVariableOp", "tf.AssignSubVariableOp"}) {
    Fails(rt->ExecuteSync(op, {variable, value}),
          {"no GPU kernel", "Create the resource on the host"});
  }

  // An op runs where its resource is, whatever its other arguments.
  const TensorHandle on_host = NewResource(*rt, value);
  Ok(rt->ExecuteSync("tf.AssignAddVariableOp", {on_host, value}));
  CHECK(Read(*rt, ReadResource(*rt, on_host)) == Floats{0, 2, 4});
}

TEST_CASE_METHOD(DeviceTest, "a function runs on the GPU, on shared memory") {
  tf.AddFunction("square_plus", {DType::kFloat32}, {{"Mul", {0, 0}}, {"AddV2", {1, 0}}}, {2});
  const TensorHandle result = rt->Execute("tf.square_plus", {Lend(Iota({3}))})[0];
  CHECK(Locate(Ok(rt->Get<DenseGpuTensor>(result))) == gpu0);
  CHECK(CountCopies(rt->report()) == 0);
  CHECK(Read(*rt, result) == Floats{0, 2, 6});
}

// TensorFlow fixes its numbering for the life of a process, so this runs in one of its own.
TEST_CASE("with visible_devices=1, TensorFlow's GPU:0 is CUDA device 1", "[.visible_devices]") {
  LoadTestDevice();
  SimulatorTest test;
  test.AllowLeaks();
  const auto runtime = test.NewRuntime({}, {.builtin_kernels = false});
  Ok(runtime->LoadPlugin("tensorflow", {.settings = {{"visible_devices", "1"}}}));
  CHECK(Ok(runtime->FindDevice("GPU:0")) == kGpu1);
  Fails(runtime->FindDevice("GPU:1"), {"GPU:0"});
  for (const Device device : {kGpu1, kGpu0}) {
    const DenseGpuTensor x = Upload(*runtime, Iota({3}), device);
    const TensorHandle sum = runtime->Execute("tf.AddV2", {x, x})[0];
    CHECK(Ok(sum.Await()).device() == (device == kGpu1 ? kGpu1 : Device::Cpu()));
    CHECK(Read(*runtime, sum) == Floats{0, 2, 4});
  }
}

}  // namespace
}  // namespace gangway::test
