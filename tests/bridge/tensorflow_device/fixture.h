// A runtime and an embedder's TensorFlow that share the simulator's GPUs, under its checker.
#ifndef GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_FIXTURE_H_
#define GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_FIXTURE_H_

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "tensorflow/c/c_api_experimental.h"
#include "tests/bridge/tensorflow/embedder.h"
#include "tests/bridge/tensorflow_device/gpu.h"
#include "tests/support/gpu.h"

namespace gangway::test {

// Once for each process, before its first context.
inline void LoadTestDevice() {
  Dl_info library{};
  REQUIRE(dladdr(reinterpret_cast<void*>(&gw_sim_reset), &library) != 0);
  setenv("GANGWAY_TEST_DRIVER", library.dli_fname, 1);
  REQUIRE(dladdr(reinterpret_cast<void*>(&test_device::Gpus), &library) != 0);
  const std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)> status(TF_NewStatus(),
                                                                      TF_DeleteStatus);
  TF_LoadPluggableDeviceLibrary(library.dli_fname, status.get());
  INFO(TF_Message(status.get()));
  REQUIRE(TF_GetCode(status.get()) == TF_OK);
}

// The first context makes streams that last as long as the process. Making it before the simulator
// is reset keeps them out of the leak check.
struct WarmTensorFlow {
  WarmTensorFlow() {
    static bool warm = false;
    if (std::exchange(warm, true)) return;
    LoadTestDevice();
    const Embedder first;
  }
};

class DeviceTest : WarmTensorFlow, public SimulatorTest {
 public:
  // In it tf.AddV2 is TensorFlow's on a GPU, while tf.Mul and tf.Relu stay native.
  std::unique_ptr<Runtime> Connect(Policy policy = {}) const {
    std::unique_ptr<Runtime> runtime = tf.Connect({.policy = std::move(policy), .gpu = gpu});
    Ok(runtime->AddKernel("tf.AddV2", [](KernelCall&) { return Decline(); },
                          {.on_gpu = true, .replace = true}));
    return runtime;
  }

  // A copy of `tensor` in memory on `gpu0` that is ready, has an outside owner, and is not in the
  // report.
  DenseGpuTensor Lend(const DenseHostTensor& tensor, const Releases& releases = {}) const {
    const DenseGpuTensor block = Upload(*rt, tensor, gpu0);
    Ok(rt->Synchronize());
    rt->ResetReport();
    Ref<Buffer> buffer = Ok(Buffer::Adopt(const_cast<void*>(block.data()), block.size_bytes(),
                                          releases.Owner(std::make_shared<DenseTensor>(block)),
                                          {gpu0, MemoryKind::kDevice}));
    return Ok(DenseGpuTensor::Create(std::move(buffer), block.dtype(), block.layout()));
  }

  // Where the driver says that a tensor's bytes are.
  Device Locate(const DenseTensor& tensor) const {
    const MemoryInfo info = Ok(gpu->Locate(tensor.data(), tensor.size_bytes()));
    CHECK(info.kind == MemoryKind::kDevice);
    return info.device;
  }

  // TensorFlow's GPU:0 and GPU:1. The suite runs a second time with GANGWAY_TEST_GPUS=1,0.
  const bool swapped = std::getenv("GANGWAY_TEST_GPUS") != nullptr;
  const Device gpu0 = swapped ? kGpu1 : kGpu0;
  const Device gpu1 = swapped ? kGpu0 : kGpu1;

  Embedder tf;
  std::unique_ptr<Runtime> rt = Connect();
};

// Keeps the work on TensorFlow's GPU:0 pending until Release or destruction.
class HoldTensorFlow {
 public:
  HoldTensorFlow() {
    test_device::Gpu& gpu = test_device::Gpus()[0];
    const std::scoped_lock lock(gpu.mutex);
    streams_ = gpu.streams;
    REQUIRE_FALSE(streams_.empty());
    for (CUstream stream : streams_) REQUIRE(gw_sim_hold_stream(stream));
  }
  HoldTensorFlow(const HoldTensorFlow&) = delete;
  HoldTensorFlow& operator=(const HoldTensorFlow&) = delete;
  ~HoldTensorFlow() { Release(); }

  void Release() {
    for (CUstream stream : std::exchange(streams_, {})) gw_sim_release_stream(stream);
  }

 private:
  std::vector<CUstream> streams_;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_TENSORFLOW_DEVICE_FIXTURE_H_
