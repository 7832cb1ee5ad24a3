// Device memory that someone outside Gangway also uses: DLPack imports and exports, and borrowed
// handles. A held stream leaves the checker no accidental order.
#include <cuda.h>

#include <catch2/generators/catch_generators.hpp>

#include "tests/gpu_runtime/helpers.h"

namespace gangway::test {
namespace {

// The two floats at `data`, which the caller keeps alive, as another library would export them.
TensorHandle ImportPair(Runtime& runtime, const void* data, DLDeviceType label = kDLCUDA,
                        const CallOptions& options = {}) {
  static int64_t shape = 2;
  auto* managed = new DLManagedTensorVersioned{
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .deleter = [](DLManagedTensorVersioned* self) { delete self; },
      .dl_tensor = {const_cast<void*>(data), {label, 0}, 1, {kDLFloat, 32, 1}, &shape}};
  return Ok(runtime.FromDLPack(managed, options));
}

// Copies two floats, and tells Gangway only of `uses`.
void CopyPair(Stream& stream, const void* from, const void* to,
              absl::Span<const BufferUse> uses = {}) {
  Ok(stream.Submit(uses, [&] {
    CHECK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), 8,
                        static_cast<CUstream>(stream.native())) == CUDA_SUCCESS);
    return absl::OkStatus();
  }));
}

void InHostFunction(Gpu& gpu, std::function<void()> function) {
  const Ref<Stream> stream = Ok(gpu.CreateStream(kGpu0));
  const auto call = [](void* pointer) { (*static_cast<std::function<void()>*>(pointer))(); };
  REQUIRE(cuLaunchHostFunc(static_cast<CUstream>(stream->native()), call, &function) ==
          CUDA_SUCCESS);
  Ok(stream->Synchronize());
}

struct Outsiders : SimulatorTest {
  Outsiders() { Ok(runtime->Synchronize()); }

  const std::unique_ptr<Runtime> runtime = NewRuntime({"reference"});
  const Ref<Stream> slow = Ok(gpu->CreateStream(kGpu0));
  const DenseGpuTensor block = Upload(*runtime, Host({4}, {1, 2, 3, 4}));
  const float* const floats = static_cast<const float*>(block.data());
  const DenseGpuTensor spare = Upload(*runtime, Host({2}, {7, 8}));
};

TEST_CASE_METHOD(Outsiders, "a read of an import follows a write to one that it overlaps") {
  const bool imported_first = GENERATE(true, false);
  const TensorHandle left = ImportPair(*runtime, floats);
  TensorHandle right = imported_first ? ImportPair(*runtime, floats + 1) : TensorHandle();
  Hold hold(slow);
  Queue(*runtime, "ref.AddInPlace", {left, left}, {.stream = slow});
  if (!imported_first) right = ImportPair(*runtime, floats + 1);
  const TensorHandle read = Queue(*runtime, "tf.Relu", {right});
  hold.Release();
  CHECK(Read(*runtime, read) == Floats{4, 3});
}

TEST_CASE_METHOD(Outsiders, "a write to an import follows a read of a dropped one it overlaps") {
  const TensorHandle left = ImportPair(*runtime, floats);
  const TensorHandle right = ImportPair(*runtime, floats + 2);
  Hold hold(slow);
  const TensorHandle read =
      Now(*runtime, "tf.Relu", {ImportPair(*runtime, floats + 1)}, {.stream = slow});
  for (const TensorHandle& x : {left, right}) Queue(*runtime, "ref.AddInPlace", {x, x});
  hold.Release();
  CHECK(Read(*runtime, read) == Floats{2, 3});
  CHECK(Read(*runtime, right) == Floats{6, 8});
}

TEST_CASE_METHOD(Outsiders, "a pinned import is read after the stream that it was given") {
  const DenseHostTensor pinned = CopyInto(Ok(gpu->PinnedAllocator()), Iota({2}));
  Hold hold(slow);
  CopyPair(*slow, floats, pinned.data());
  const TensorHandle imported = ImportPair(*runtime, pinned.data(), kDLCUDAHost, {.stream = slow});
  CHECK(BlocksOn(hold, [&] { CHECK(Read(*runtime, imported) == Floats{1, 2}); }));
  Ok(slow->Synchronize());
}

TEST_CASE_METHOD(Outsiders, "a read follows what a live export's consumer has written") {
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(spare, {.stream = slow}));
  Ok(slow->Synchronize());
  Hold hold(slow);
  CopyPair(*slow, floats, exported->dl_tensor.data);
  const TensorHandle read = Queue(*runtime, "tf.Relu", {spare});
  hold.Release();
  CHECK(Read(*runtime, read) == Floats{1, 2});

  exported->deleter(exported);
  Ok(runtime->Synchronize());
  Ok(slow->Synchronize());
  const Hold no_longer_matters(slow);
  CHECK(Read(*runtime, spare) == Floats{1, 2});
}

TEST_CASE_METHOD(Outsiders, "a write follows what a live export's consumer has read") {
  DLManagedTensorVersioned* exported = Ok(runtime->ToDLPack(block, {.stream = slow}));
  Ok(slow->Synchronize());
  Hold hold(slow);
  CopyPair(*slow, exported->dl_tensor.data, spare.data(), {{spare.buffer().get(), Access::kWrite}});
  Queue(*runtime, "ref.AddInPlace", {block, block});
  hold.Release();
  CHECK(Read(*runtime, spare) == Floats{1, 2});
  exported->deleter(exported);
}

TEST_CASE_METHOD(Outsiders, "an export deleted in a host function outlives its consumer's work") {
  DLManagedTensorVersioned* exported =
      Ok(runtime->ToDLPack(Upload(*runtime, Iota({2})), {.stream = slow}));
  Ok(slow->Synchronize());
  Hold hold(slow);
  CopyPair(*slow, exported->dl_tensor.data, spare.data(), {{spare.buffer().get(), Access::kWrite}});
  InHostFunction(*gpu, [&] { exported->deleter(exported); });
  for (int hop = 0; hop < 2; ++hop) LetReleasesRun(*slow);
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 0);
  hold.Release();
  Ok(runtime->Synchronize());
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 1);
  CHECK(Read(*runtime, spare) == Floats{0, 1});
}

TEST_CASE_METHOD(Outsiders, "a borrowed tensor may be dropped in a host function") {
  TensorHandle legacy = runtime->Get(Upload(*runtime, Iota({2})), "reference");
  Ok(Ok(legacy.Await()).As<LegacyTensor>()->Borrow());
  Ok(runtime->Synchronize());
  InHostFunction(*gpu, [&] { legacy = {}; });
  Ok(runtime->Synchronize());
  CHECK(gw_sim_call_count("cuMemFreeAsync") == 1);
}

TEST_CASE_METHOD(Outsiders, "each use of a borrowed tensor follows the framework's own stream") {
  const AnyTensor legacy = Ok(runtime->Get(spare, "reference"));
  const auto waits_of_a_read = [&] {
    Ok(runtime->Synchronize());
    const uint64_t before = gw_sim_call_count("cuStreamWaitEvent");
    Queue(*runtime, "tf.Relu", {spare});
    return gw_sim_call_count("cuStreamWaitEvent") - before;
  };
  CHECK(waits_of_a_read() == 0);
  Ok(legacy.As<LegacyTensor>()->Borrow());
  for (int use = 0; use < 2; ++use) CHECK(waits_of_a_read() > 0);
}

TEST_CASE_METHOD(SimulatorTest,
                 "memory that no stream has used may be dropped in a host function") {
  const bool pinned = GENERATE(true, false);
  const bool adopted = GENERATE(true, false);
  CAPTURE(pinned, adopted);
  Ref<Buffer> buffer =
      Ok(Buffer::Allocate(8, Ok(pinned ? gpu->PinnedAllocator() : gpu->ManagedAllocator(kGpu0))));
  if (adopted) {
    // An owner that calls the driver itself, as another library's would.
    const auto release = [buffer](void* /*data*/) {
      CUcontext current = nullptr;
      cuCtxGetCurrent(&current);
    };
    void* data = const_cast<void*>(buffer->data());
    buffer = Ok(gpu->Adopt(data, 8, std::shared_ptr<void>(data, release)));
  }
  InHostFunction(*gpu, [&] { buffer = nullptr; });
  gpu->Reclaim();
  CHECK(gw_sim_call_count(pinned ? "cuMemFreeHost" : "cuMemFree") == 1);
}

}  // namespace
}  // namespace gangway::test
