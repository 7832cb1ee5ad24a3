#include "gpus.h"

#include <ATen/Context.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "error.h"
#include "gangway/sdk/cuda_loader.h"

namespace gangway::pytorch {
namespace {

template <typename Function>
bool FindInTorch(const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

}  // namespace

Gpus::Gpus(void* get_proc_address) {
  if (get_proc_address == nullptr || !c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return;
  const std::unique_ptr<void, int (*)(void*)> driver(
      dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (driver == nullptr || dlsym(driver.get(), "cuGetProcAddress_v2") != get_proc_address) return;
  if (!sdk::CudaLoader(get_proc_address).Find("cuStreamIsCapturing", is_capturing_) ||
      !FindInTorch("aoti_torch_create_cuda_stream_guard", create_stream_guard_) ||
      !FindInTorch("aoti_torch_delete_cuda_stream_guard", delete_stream_guard_)) {
    return;
  }
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): c10::DeviceIndex is a number.
  count_ = c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount();
  // Sets the caching allocator up, which wrapping memory does not do.
  if (count_ > 0) at::globalContext().lazyInitDevice(c10::kCUDA);
}

[[gnu::noinline]] void Gpus::CheckGpu(c10::Device device) const {
  if (count_ > 0 && device.index() < count_) return;
  Fail(GW_INVALID_ARGUMENT, "there is no device ", device, ": PyTorch shares ", count_,
       " GPUs with this runtime. It needs a CUDA build, and Gangway needs the system's driver.");
}

void Gpus::RefuseCapture(const CudaStream& stream) const {
  constexpr int kCaptureImplicit = 906;  // a CUresult: the default stream would join a capture
  int status = 0;
  if (is_capturing_(stream.native, &status) != kCaptureImplicit && status == 0) return;
  Fail(GW_FAILED_PRECONDITION, "PyTorch's ", stream.stream,
       " is being captured into a CUDA graph, which Gangway's work cannot join. Do this before or"
       " after the capture.");
}

CudaStream Gpus::UsersStream(c10::Device device) const {
  CheckGpu(device);
  const CudaStream current = CurrentStream(device);
  // An external stream's id is its address, and its owner may destroy it. The others live for good.
  if (current.stream.id() != 0 && current.stream.id() % 2 == 0) return current;
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(followers_, current) == 0) followers_.push_back(current);
  return current;
}

void Gpus::Fence(c10::Device device, void* stream) const {
  if (!device.is_cuda()) return;
  const CudaStream current = UsersStream(device);
  const Scope scope(*this, device, stream);
  const c10::Stream ours = CurrentStream(device).stream;
  const auto follow = [&](const CudaStream& theirs) {
    if (theirs.native == stream || theirs.stream.device() != device) return;
    if (theirs.native == nullptr) RefuseCapture(theirs);
    c10::Event event(c10::kCUDA);
    event.record(theirs.stream);
    // Another thread may begin a capture at any time. A captured event harms it only if waited for.
    if (theirs.native != nullptr) RefuseCapture(theirs);
    event.block(ours);
  };
  follow(current);
  const std::lock_guard lock(mutex_);
  for (const CudaStream& other : followers_) {
    if (other != current) follow(other);
  }
}

void Gpus::Follow(c10::Device device, void* stream) const {
  if (!device.is_cuda()) return;
  const CudaStream theirs = UsersStream(device);
  if (theirs.native == stream) return;
  RefuseCapture(theirs);
  const Scope scope(*this, device, stream);
  c10::Event event(c10::kCUDA);
  event.record(CurrentStream(device).stream);
  event.block(theirs.stream);
}

[[gnu::noinline]] void Gpus::Scope::Enter(c10::Device device, void* stream) {
  gpus_.CheckGpu(device);
  // PyTorch would take its own stream for an external one, and so for a different one.
  if (CurrentStream(device).native == stream) return;
  if (gpus_.create_stream_guard_(stream, device.index(), &guard_) != 0) {
    Fail(GW_INTERNAL, "PyTorch cannot switch to the given stream on ", device);
  }
}

}  // namespace gangway::pytorch
