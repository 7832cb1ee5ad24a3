#include "gpus.h"

#include <ATen/Context.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "error.h"

namespace gangway::pytorch {
namespace {

template <typename Function>
bool Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device);
}

void Order(c10::Stream first, c10::Stream then) {
  if (first == then) return;
  c10::Event event(c10::kCUDA);
  event.record(first);
  event.block(then);
}

}  // namespace

Gpus::Gpus(void* get_proc_address) {
  if (get_proc_address == nullptr || !c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return;
  // Gangway keeps its driver loaded, so what we find in it outlasts this reference.
  const std::unique_ptr<void, int (*)(void*)> driver(
      dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (driver == nullptr || dlsym(driver.get(), "cuGetProcAddress_v2") != get_proc_address) return;
  if (!Find(driver.get(), "cuCtxGetCurrent", get_context_) ||
      !Find(driver.get(), "cuCtxSetCurrent", set_context_) ||
      !Find(RTLD_DEFAULT, "aoti_torch_create_cuda_stream_guard", create_stream_guard_) ||
      !Find(RTLD_DEFAULT, "aoti_torch_delete_cuda_stream_guard", delete_stream_guard_)) {
    return;
  }
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): c10::DeviceIndex is a number.
  count_ = c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount();
  // Sets the caching allocator up, which wrapping memory does not do.
  if (count_ > 0) at::globalContext().lazyInitDevice(c10::kCUDA);
}

void Gpus::CheckGpu(c10::Device device) const {
  if (count_ > 0 && device.index() < count_) return;
  Fail(GW_INVALID_ARGUMENT, "there is no device ", device, ": PyTorch shares ", count_,
       " GPUs with this runtime. It needs a CUDA build, and Gangway needs the system's driver.");
}

void Gpus::Fence(c10::Device device, void* stream) const {
  if (!device.is_cuda()) return;
  CheckGpu(device);
  const c10::Stream theirs = CurrentStream(device);
  const Scope scope(*this, device, stream);
  const c10::Stream ours = CurrentStream(device);
  Order(theirs, ours);
  const std::lock_guard lock(followers_->mutex);
  for (const c10::Stream follower : followers_->streams) {
    if (follower != theirs && follower.device() == theirs.device()) Order(follower, ours);
  }
}

void Gpus::Follow(c10::Device device, void* stream) const {
  if (!device.is_cuda()) return;
  CheckGpu(device);
  const c10::Stream theirs = CurrentStream(device);
  const Scope scope(*this, device, stream);
  Order(CurrentStream(device), theirs);
  // An external stream's id is its address, and its owner may destroy it. The others live for good.
  if (theirs.id() != 0 && theirs.id() % 2 == 0) return;
  const std::lock_guard lock(followers_->mutex);
  std::vector<c10::Stream>& streams = followers_->streams;
  if (std::find(streams.begin(), streams.end(), theirs) == streams.end()) streams.push_back(theirs);
}

void Gpus::Scope::Enter(c10::Device device, void* stream) {
  gpus_.CheckGpu(device);
  if (gpus_.get_context_(&context_) != 0) {
    Fail(GW_INTERNAL, "cannot read the thread's CUDA context");
  }
  if (gpus_.create_stream_guard_(stream, device.index(), &guard_) != 0) {
    gpus_.set_context_(context_);
    Fail(GW_INTERNAL, "PyTorch cannot switch to the given stream on ", device);
  }
}

void Gpus::Scope::Leave() {
  gpus_.delete_stream_guard_(guard_);
  gpus_.set_context_(context_);
}

}  // namespace gangway::pytorch
