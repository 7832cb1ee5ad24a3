#include "cuda_allocator.h"

#include <optional>

#include "cuda_stream.h"
#include "host_runtime/src/blocking.h"

namespace gangway::internal {
namespace {

class CudaAllocator final : public Allocator {
 public:
  CudaAllocator(Ref<CudaContext> context, MemoryKind kind)
      : Allocator({kind == MemoryKind::kPinned ? Device::Cpu() : context->device(), kind}),
        context_(std::move(context)) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* stream) override {
    Driver& driver = context_->driver();
    void* host = nullptr;
    CUdeviceptr device = 0;
    const absl::Status status = context_->Run([&] {
      switch (info().kind) {
        case MemoryKind::kPinned:
          return GW_CUDA(driver, MemHostAlloc, &host, size,
                         CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        case MemoryKind::kManaged:
          return GW_CUDA(driver, MemAllocManaged, &device, size, CU_MEM_ATTACH_GLOBAL);
        default:
          if (context_->pool() == nullptr) {
            return absl::FailedPreconditionError(
                "the device has no memory pools. Give the runtime an allocator of your own, in "
                "RuntimeOptions::allocators.");
          }
          return GW_CUDA(driver, MemAllocFromPoolAsync, &device, size, context_->pool(),
                         Native(*stream));
      }
    });
    if (!status.ok()) {
      return Annotate(status, "cannot allocate ", size, " bytes of ", Name(info().kind),
                      " memory on ", info().device);
    }
    return host != nullptr ? host : reinterpret_cast<void*>(device);
  }

  void Deallocate(void* data, size_t /*size*/, Stream* stream) override {
    Driver& driver = context_->driver();
    const auto free = [&] {
      switch (info().kind) {
        case MemoryKind::kPinned:
          return GW_CUDA_INSIST(driver, MemFreeHost, data);
        case MemoryKind::kManaged:
          return GW_CUDA_INSIST(driver, MemFree, DevicePointer(data));
        default:
          return GW_CUDA_INSIST(driver, MemFreeAsync, DevicePointer(data), Native(*stream));
      }
    };
    // The other frees may wait for the device.
    std::optional<BlockingScope> blocking;
    if (!stream_ordered()) blocking.emplace();
    context_->Run(free).IgnoreError();
  }

  bool stream_ordered() const override { return info().kind == MemoryKind::kDevice; }

 private:
  const Ref<CudaContext> context_;
};

}  // namespace

Ref<Allocator> MakeCudaAllocator(Ref<CudaContext> context, MemoryKind kind) {
  return MakeRef<CudaAllocator>(std::move(context), kind);
}

}  // namespace gangway::internal
