// The conversions of dense_gpu. Every copy gathers as it goes, so its result is compact whatever
// the source's layout, and no copy blocks a thread that was not going to wait for it.
#include "cuda_gpu.h"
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
struct ChunkCopier {
  static absl::StatusOr<ChunkCopier> For(CudaGpu& gpu, const DenseTensor& tensor, CopyPlan plan,
                                         const ConversionContext& context) {
    GW_ASSIGN_OR_RETURN(const KernelModule* kernels, gpu.Kernels(tensor.device()));
    GW_ASSIGN_OR_RETURN(Ref<Stream> stream, context.stream(tensor.device()));
    return ChunkCopier{kernels, std::move(stream), tensor, std::move(plan)};
  }

  absl::Status ToSlot(const Chunk& chunk) const {
    return Submit(*tensor.buffer(), tensor.data(), chunk.slot, chunk.origin, chunk);
  }
  absl::Status FromSlot(const Chunk& chunk) const {
    return Submit(chunk.slot, chunk.origin, *tensor.buffer(), Bytes(tensor), chunk);
  }
  absl::Status Submit(const Buffer& source, const void* from, const Buffer& target, void* to,
                      const Chunk& chunk) const {
    const auto copy = [&] {
      return kernels->Copy(*stream, plan, from, to, chunk.first, chunk.count);
    };
    return stream->Submit({{&source, Access::kRead}, {&target, Access::kWrite}}, copy).status();
  }

  const KernelModule* kernels;
  Ref<Stream> stream;
  DenseTensor tensor;
  CopyPlan plan;
};

CopyPlan Contiguous(const CopyPlan& like) {
  return {.dims = {{like.count, like.unit, like.unit}}, .unit = like.unit, .count = like.count};
}

Async<DenseTensor> Stage(CudaGpu& gpu, const DenseTensor& result, const CopyPlan& plan,
                         const ConversionContext& context, Device device,
                         std::function<absl::Status(const Chunk&)> start,
                         std::function<void(const Chunk&)> finish = nullptr) {
  GW_ASSIGN_OR_RETURN(StagingPool * pool, gpu.Staging());
  GW_ASSIGN_OR_RETURN(Ref<Stream> stream, context.stream(device));
  return pool->Run({result, plan.unit, std::move(stream), std::move(start), std::move(finish),
                    context.awaited(Trusted())});
}

absl::Status CopyFromPeer(CudaGpu& gpu, const DenseTensor& from, const DenseTensor& to,
                          const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> source, gpu.Context(from.device()));
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> target, gpu.Context(to.device()));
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

Async<DenseHostTensor> WhenWritten(const DenseTensor& tensor, Stream& stream,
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

template <typename Source>
absl::StatusOr<DenseGpuTensor> CopyOnDevice(CudaGpu& gpu, const Source& tensor,
                                            const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
  if (copy.size_bytes() != 0) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    GW_RETURN_IF_ERROR(gpu.Copy(*stream, tensor, copy));
  }
  return DenseGpuTensor::From(std::move(copy));
}

Async<DenseGpuTensor> Upload(CudaGpu& gpu, const DenseHostTensor& tensor,
                             const ConversionContext& context) {
  // The device reads pinned and managed memory itself.
  const Buffer& source = *tensor.buffer();
  if (source.device().is_added()) {
    GW_RETURN_IF_ERROR(context.WaitOnHost(source, Access::kRead));
  }
  if (tensor.size_bytes() == 0 ||
      (source.memory_kind() != MemoryKind::kPageable && !source.device().is_added())) {
    return CopyOnDevice(gpu, tensor, context);
  }
  const CopyPlan plan = CopyPlan::Gather(tensor);
  GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
  GW_ASSIGN_OR_RETURN(const ChunkCopier copier,
                      ChunkCopier::For(gpu, copy, Contiguous(plan), context));
  return As<DenseGpuTensor>(Stage(gpu, copy, plan, context, copy.device(), [=](const Chunk& chunk) {
    plan.Run(chunk.cpu, tensor.data(), chunk.origin, chunk.first, chunk.count);
    return copier.FromSlot(chunk);
  }));
}

Async<DenseHostTensor> Download(CudaGpu& gpu, const DenseGpuTensor& tensor,
                                const ConversionContext& context) {
  if (tensor.size_bytes() != 0) GW_RETURN_IF_ERROR(context.RecordHostSync());
  GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
  if (copy.size_bytes() == 0) return DenseHostTensor::From(copy);
  if (copy.buffer()->memory_kind() == MemoryKind::kPinned) {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream(tensor.device()));
    GW_RETURN_IF_ERROR(gpu.Copy(*stream, tensor, copy));
    return WhenWritten(copy, *stream, context);
  }
  const CopyPlan plan = CopyPlan::Gather(tensor);
  GW_ASSIGN_OR_RETURN(const ChunkCopier copier, ChunkCopier::For(gpu, tensor, plan, context));
  return As<DenseHostTensor>(Stage(
      gpu, copy, plan, context, tensor.device(),
      [=](const Chunk& chunk) { return copier.ToSlot(chunk); },
      [copy, flat = Contiguous(plan)](const Chunk& chunk) {
        flat.Run(chunk.cpu, chunk.origin, Bytes(copy), chunk.first, chunk.count);
      }));
}

Async<DenseGpuTensor> CopyBetweenDevices(CudaGpu& gpu, const DenseGpuTensor& tensor,
                                         const ConversionContext& context) {
  GW_ASSIGN_OR_RETURN(const DenseTensor copy, context.Allocate(tensor.dtype(), tensor.shape()));
  if (copy.size_bytes() == 0) return DenseGpuTensor::From(copy);
  GW_ASSIGN_OR_RETURN(const bool peers, gpu.EnablePeerAccess(copy.device(), tensor.device()));
  // Gathering would need a kernel to read the peer's memory, which a foreign pool may not allow.
  if (peers && tensor.layout().is_compact()) {
    GW_RETURN_IF_ERROR(CopyFromPeer(gpu, tensor, copy, context));
    return DenseGpuTensor::From(copy);
  }
  const CopyPlan plan = CopyPlan::Gather(tensor);
  GW_ASSIGN_OR_RETURN(const ChunkCopier source, ChunkCopier::For(gpu, tensor, plan, context));
  GW_ASSIGN_OR_RETURN(const ChunkCopier target,
                      ChunkCopier::For(gpu, copy, Contiguous(plan), context));
  return As<DenseGpuTensor>(
      Stage(gpu, copy, plan, context, copy.device(), [=](const Chunk& chunk) -> absl::Status {
        GW_RETURN_IF_ERROR(source.ToSlot(chunk));
        return target.FromSlot(chunk);
      }));
}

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

// `convert` as the registry takes it. The result keeps `gpu` alive.
template <typename Result, typename Source>
auto BoundTo(CudaGpu* gpu, Result (*convert)(CudaGpu&, const Source&, const ConversionContext&)) {
  return [gpu = Ref<CudaGpu>::Share(gpu), convert](const Source& tensor,
                                                   const ConversionContext& context) {
    return convert(*gpu, tensor, context);
  };
}

}  // namespace

absl::Status CudaGpu::AddConversions(Registry& registry) {
  GW_RETURN_IF_ERROR(
      registry.Add("copy_on_gpu", Cost::kCopy, BoundTo(this, CopyOnDevice<DenseGpuTensor>)));
  GW_RETURN_IF_ERROR(registry.Add("upload", Cost::kTransfer, BoundTo(this, Upload)));
  GW_RETURN_IF_ERROR(registry.Add("download", Cost::kTransfer, BoundTo(this, Download)));
  GW_RETURN_IF_ERROR(
      registry.Add("copy_between_gpus", Cost::kTransfer, BoundTo(this, CopyBetweenDevices)));
  GW_RETURN_IF_ERROR(registry.Add("managed_to_host", Cost::kShare, ShareWithHost));
  return registry.Add("managed_to_gpu", Cost::kShare, ShareWithGpu);
}

}  // namespace gangway::internal
