// Device names, and DLPack tensors in GPU memory.
#include <dlfcn.h>

#include "gangway/plugin_abi.h"
#include "tests/support/gpu.h"

namespace gangway::test {
namespace {

TEST_CASE_METHOD(SimulatorTest, "device names resolve in long and short forms") {
  const auto runtime = NewRuntime({"reference"});
  for (const char* name :
       {"/job:localhost/replica:0/task:0/device:GPU:1", "/job:localhost/device:GPU:1",
        "/device:GPU:1", "/gpu:1", "GPU:1", "gpu:1", "cuda:1"}) {
    CHECK(Ok(runtime->FindDevice(name)) == kGpu1);
  }
  for (const char* name : {"cpu", "cpu:0", "CPU:0", "/device:CPU:0"})
    CHECK(Ok(runtime->FindDevice(name)) == Device::Cpu());
  for (const char* name :
       {"/job:worker/replica:0/task:0/device:GPU:0", "/job:localhost/task:1/device:GPU:0", "GPU:2",
        "gpu:-1", "cuda:", "TPU:0", "/job:localhost", "GPU:0/GPU:1", "/", ""}) {
    Fails(runtime->FindDevice(name),
          {"cpu:0, gpu:0, gpu:1", "/job:localhost/replica:0/task:0/device:GPU:1"});
  }
}

TEST_CASE_METHOD(SimulatorTest,
                 "an export is ready on the consumer's stream, and outlives its work") {
  const auto runtime = NewRuntime();
  const auto consumer = NewRuntime();
  const Ref<Stream> stream = Ok(consumer->stream(kGpu0));
  TensorHandle x = Upload(*runtime, Iota({4}));
  Hold producing(*runtime, kGpu0);
  DLManagedTensorVersioned* exported =
      Ok(runtime->ToDLPack(runtime->Execute("tf.AddV2", {x, x})[0], {.stream = stream}));
  CHECK(exported->dl_tensor.device.device_type == kDLCUDA);

  // A tensor of another producer's, as far as the consumer can tell.
  x = Ok(consumer->FromDLPack(
      new DLManagedTensorVersioned{.version = exported->version,
                                   .deleter = [](DLManagedTensorVersioned* self) { delete self; },
                                   .dl_tensor = exported->dl_tensor}));
  const TensorHandle squares = consumer->Execute("tf.Mul", {x, x})[0];
  Ok(squares.Await());
  exported->deleter(exported);
  producing.Release();
  CHECK(Read(*consumer, squares) == Floats{0, 4, 16, 36});
  CHECK(runtime->report().host_syncs == 0);
}

TEST_CASE_METHOD(SimulatorTest, "an import whose label lies about its device is refused") {
  const auto runtime = NewRuntime();
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(Iota({4}), {.device = kGpu1}));
  DLManagedTensorVersioned lying = {.version = exported->version, .dl_tensor = exported->dl_tensor};
  lying.dl_tensor.device.device_id = 0;
  Fails(runtime->FromDLPack(&lying), {"says gpu:0", "on gpu:1"});
  float host[4] = {};
  lying.dl_tensor.data = host;
  Fails(runtime->FromDLPack(&lying), {"not device, managed or pinned"});
  exported->dl_tensor.device.device_id = 0;
  Fails(runtime->FromDLPack(exported), {"says gpu:0", "on gpu:1"});
}

TEST_CASE_METHOD(GpuTest,
                 "a cached upload is dropped by a write, and never made of exposed memory") {
  const auto runtime = NewRuntime();
  const TensorHandle x = Iota({2});
  const auto relu = [&] {
    return Read(*runtime, runtime->Execute("tf.Relu", {x}, {}, {.device = kGpu0})[0]);
  };
  const auto uploads = [&] {
    const Report report = runtime->ResetReport();
    const auto row = std::ranges::find(report.conversions, "upload", &Report::Conversion::name);
    return row != report.conversions.end() ? row->calls : 0;
  };
  CHECK((relu() == Floats{0, 1} && relu() == Floats{0, 1} && uploads() == 1));
  Ok(runtime->Execute("aten::add_.Tensor", {x, x}).Await());
  CHECK((relu() == Floats{0, 2} && uploads() == 1));

  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(x));
  for (const float value : {5.0F, 6.0F}) {
    *static_cast<float*>(exported->dl_tensor.data) = value;
    CHECK(relu() == Floats{value, 2});
  }
  exported->deleter(exported);
}

TEST_CASE_METHOD(GpuTest, "a borrowed handle can be adopted, on any device") {
  const auto runtime = NewRuntime({"reference"});
  void* library = dlopen(ListPlugins().at("reference").c_str(), RTLD_NOW);
  const gw_plugin* table =
      reinterpret_cast<decltype(&gw_get_plugin)>(dlsym(library, "gw_get_plugin"))();
  for (const Device device : {Device::Cpu(), kGpu0}) {
    const AnyTensor theirs = Ok(runtime->Get(Iota({3}), "reference", {.device = device}));
    auto* handle = static_cast<gw_handle*>(Ok(theirs.As<LegacyTensor>()->Borrow()));
    const TensorHandle adopted = Ok(runtime->Adopt("reference", table->retain(nullptr, handle)));
    CHECK(Ok(adopted.Await()).device() == device);
    CHECK(Read(*runtime, runtime->Execute("ref.Add", {adopted, theirs})[0]) == Floats{0, 2, 4});
  }
}

}  // namespace
}  // namespace gangway::test
