#include "cuda_allocator.h"

#include "cuda_stream.h"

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

  void Deallocate(void* data, size_t /*size*/, Stream* stream) noexcept override {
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
