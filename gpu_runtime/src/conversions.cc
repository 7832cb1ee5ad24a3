// The conversions of dense_gpu. Every copy gathers as it goes, so its result is compact whatever
// the source's layout, and no copy blocks a thread that was not going to wait for it.
#include "cuda_gpu.h"
#include "cuda_stream.h"
#include "gangway/gpu_tensor.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway::internal {
namespace {

using Chunk = StagedTransfer::Chunk;

void* Bytes(const DenseTensor& fresh) { return const_cast<void*>(fresh.data()); }

template <typename T>
Async<T> As(const Async<DenseTensor>& tensor) {
  return tensor.Then([](const DenseTensor& ready) { return T::From(ready); });
}

// Queues the device's half of a chunk: the part of `tensor` that it covers, to or from its slot.
class ChunkCopier {
 public:
  ChunkCopier(const KernelModule& kernels, Ref<Stream> stream, DenseTensor tensor, CopyPlan plan)
      : kernels_(&kernels),
        stream_(std::move(stream)),
        tensor_(std::move(tensor)),
        plan_(std::move(plan)) {}

  absl::Status ToSlot(const Chunk& chunk) const {
    return Submit(*tensor_.buffer(), tensor_.data(), chunk.slot, chunk.origin, chunk);
  }
  absl::Status FromSlot(const Chunk& chunk) const {
    return Submit(chunk.slot, chunk.origin, *tensor_.buffer(), Bytes(tensor_), chunk);
  }

 private:
  absl::Status Submit(const Buffer& source, const void* from, const Buffer& target, void* to,
                      const Chunk& chunk) const {
    const auto copy = [&] {
      return kernels_->Copy(*stream_, plan_, from, to, chunk.first, chunk.count);
    };
    return stream_->Submit({{&source, Access::kRead}, {&target, Access::kWrite}}, copy).status();
  }

  const KernelModule* kernels_;
  Ref<Stream> stream_;
  DenseTensor tensor_;
  CopyPlan plan_;
};

CopyPlan Contiguous(const CopyPlan& like) {
  return {.dims = {{like.count, like.unit, like.unit}}, .unit = like.unit, .count = like.count};
}

class Conversions {
 public:
  explicit Conversions(Ref<CudaGpu> gpu) : gpu_(std::move(gpu)) {}

  absl::StatusOr<DenseGpuTensor> CopyOnDevice(const DenseTensor& tensor,
                                              const ConversionContext& context) const {
    GW_ASSIGN_OR_RETURN(DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
    if (copy.size_bytes() != 0) {
      GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
      GW_RETURN_IF_ERROR(gpu_->Copy(*stream, tensor, copy));
    }
    return DenseGpuTensor::From(std::move(copy));
  }

  Async<DenseGpuTensor> Upload(const DenseHostTensor& tensor,
                               const ConversionContext& context) const {
    // The device reads pinned and managed memory itself.
    if (tensor.size_bytes() == 0 || tensor.buffer()->memory_kind() != MemoryKind::kPageable) {
      return CopyOnDevice(tensor, context);
    }
    const CopyPlan plan = CopyPlan::Gather(tensor);
    GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
    GW_ASSIGN_OR_RETURN(const ChunkCopier copier, Copier(copy, Contiguous(plan), context));
    return As<DenseGpuTensor>(Stage(copy, plan, context, copy.device(), [=](const Chunk& chunk) {
      plan.Run(chunk.cpu, tensor.data(), chunk.origin, chunk.first, chunk.count);
      return copier.FromSlot(chunk);
    }));
  }

  Async<DenseHostTensor> Download(const DenseGpuTensor& tensor,
                                  const ConversionContext& context) const {
    if (tensor.size_bytes() != 0) GW_RETURN_IF_ERROR(context.RecordHostSync());
    GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
    if (copy.size_bytes() == 0) return DenseHostTensor::From(copy);
    if (copy.buffer()->memory_kind() == MemoryKind::kPinned) {
      GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream(tensor.device()));
      GW_RETURN_IF_ERROR(gpu_->Copy(*stream, tensor, copy));
      return WhenWritten(copy, *stream, context);
    }
    const CopyPlan plan = CopyPlan::Gather(tensor);
    GW_ASSIGN_OR_RETURN(const ChunkCopier copier, Copier(tensor, plan, context));
    return As<DenseHostTensor>(Stage(
        copy, plan, context, tensor.device(),
        [=](const Chunk& chunk) { return copier.ToSlot(chunk); },
        [copy, flat = Contiguous(plan)](const Chunk& chunk) {
          flat.Run(chunk.cpu, chunk.origin, Bytes(copy), chunk.first, chunk.count);
        }));
  }

  Async<DenseGpuTensor> CopyBetweenDevices(const DenseGpuTensor& tensor,
                                           const ConversionContext& context) const {
    GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
    if (copy.size_bytes() == 0) return DenseGpuTensor::From(copy);
    GW_ASSIGN_OR_RETURN(const bool peers, gpu_->EnablePeerAccess(copy.device(), tensor.device()));
    // Gathering would need a kernel to read the peer's memory, which a foreign pool may not allow.
    if (peers && tensor.layout().is_compact()) {
      GW_RETURN_IF_ERROR(CopyFromPeer(tensor, copy, context));
      return DenseGpuTensor::From(copy);
    }
    const CopyPlan plan = CopyPlan::Gather(tensor);
    GW_ASSIGN_OR_RETURN(const ChunkCopier source, Copier(tensor, plan, context));
    GW_ASSIGN_OR_RETURN(const ChunkCopier target, Copier(copy, Contiguous(plan), context));
    return As<DenseGpuTensor>(
        Stage(copy, plan, context, copy.device(), [=](const Chunk& chunk) -> absl::Status {
          GW_RETURN_IF_ERROR(source.ToSlot(chunk));
          return target.FromSlot(chunk);
        }));
  }

 private:
  absl::StatusOr<ChunkCopier> Copier(const DenseTensor& tensor, CopyPlan plan,
                                     const ConversionContext& context) const {
    GW_ASSIGN_OR_RETURN(const KernelModule* kernels, gpu_->Kernels(tensor.device()));
    GW_ASSIGN_OR_RETURN(Ref<Stream> stream, context.stream(tensor.device()));
    return ChunkCopier(*kernels, std::move(stream), tensor, std::move(plan));
  }

  Async<DenseTensor> Stage(const DenseTensor& result, const CopyPlan& plan,
                           const ConversionContext& context, Device device,
                           std::function<absl::Status(const Chunk&)> start,
                           std::function<void(const Chunk&)> finish = nullptr) const {
    GW_ASSIGN_OR_RETURN(StagingPool * pool, gpu_->Staging());
    GW_ASSIGN_OR_RETURN(Ref<Stream> stream, context.stream(device));
    return pool->Run({result, plan.unit, std::move(stream), std::move(start), std::move(finish),
                      context.awaited(Trusted())});
  }

  absl::Status CopyFromPeer(const DenseTensor& from, const DenseTensor& to,
                            const ConversionContext& context) const {
    GW_ASSIGN_OR_RETURN(const Ref<CudaContext> source, gpu_->Context(from.device()));
    GW_ASSIGN_OR_RETURN(const Ref<CudaContext> target, gpu_->Context(to.device()));
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    const auto copy = [&] {
      return GW_CUDA(target->driver(), MemcpyPeerAsync, DevicePointer(to.data()), target->native(),
                     DevicePointer(from.data()), source->native(), from.size_bytes(),
                     Native(*stream));
    };
    return stream
        ->Submit({{from.buffer().get(), Access::kRead}, {to.buffer().get(), Access::kWrite}}, copy)
        .status();
  }

  static Async<DenseHostTensor> WhenWritten(const DenseTensor& tensor, Stream& stream,
                                            const ConversionContext& context) {
    GW_ASSIGN_OR_RETURN(Events writes,
                        tensor.buffer()->allocation()->Conflicts(Access::kRead, nullptr));
    Promise<DenseHostTensor> promise;
    Async<DenseHostTensor> written = promise.async();
    WhenDoneOrNow(stream, std::move(writes), context.awaited(Trusted()),
                  [tensor, promise = std::move(promise)](const absl::Status& status) mutable {
                    promise.Set(status.ok() ? DenseHostTensor::From(tensor) : status);
                  });
    return written;
  }

  Ref<CudaGpu> gpu_;
};

// The planner sends only managed memory through these two.
absl::StatusOr<DenseHostTensor> ShareWithHost(const DenseGpuTensor& tensor,
                                              const ConversionContext& context) {
  GW_RETURN_IF_ERROR(context.WaitOnHost(*tensor.buffer(), Access::kRead));
  return DenseHostTensor::From(tensor);
}

absl::StatusOr<DenseGpuTensor> ShareWithGpu(const DenseHostTensor& tensor,
                                            const ConversionContext& /*context*/) {
  return DenseGpuTensor::From(tensor);
}

}  // namespace

absl::Status CudaGpu::AddConversions(Registry& registry) {
  using Context = const ConversionContext&;
  const Conversions with(Ref<CudaGpu>::Share(this));
  GW_RETURN_IF_ERROR(registry.Add("copy_on_gpu", Cost::kCopy,
                                  [with](const DenseGpuTensor& tensor, Context context) {
                                    return with.CopyOnDevice(tensor, context);
                                  }));
  GW_RETURN_IF_ERROR(registry.Add("upload", Cost::kTransfer,
                                  [with](const DenseHostTensor& tensor, Context context) {
                                    return with.Upload(tensor, context);
                                  }));
  GW_RETURN_IF_ERROR(registry.Add("download", Cost::kTransfer,
                                  [with](const DenseGpuTensor& tensor, Context context) {
                                    return with.Download(tensor, context);
                                  }));
  GW_RETURN_IF_ERROR(registry.Add("copy_between_gpus", Cost::kTransfer,
                                  [with](const DenseGpuTensor& tensor, Context context) {
                                    return with.CopyBetweenDevices(tensor, context);
                                  }));
  GW_RETURN_IF_ERROR(registry.Add("managed_to_host", Cost::kShare, ShareWithHost));
  return registry.Add("managed_to_gpu", Cost::kShare, ShareWithGpu);
}

}  // namespace gangway::internal
