#include "cuda_gpu.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "cuda_allocator.h"
#include "host_runtime/internal/base/blocking.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway {

absl::StatusOr<Ref<Gpu>> Gpu::Open(const GpuOptions& options) {
  if (options.staging_bytes < internal::StagingPool::kMinBytes) {
    return internal::InvalidArgument("staging_bytes must be at least ",
                                     internal::StagingPool::kMinBytes);
  }
  GW_ASSIGN_OR_RETURN(std::shared_ptr<internal::Driver> driver, internal::Driver::Load(options));
  int count = 0;
  GW_RETURN_IF_ERROR(GW_CUDA(*driver, DeviceGetCount, &count));
  if (count == 0) return absl::UnavailableError(internal::kNoDevice);
  return Ref<Gpu>(MakeRef<internal::CudaGpu>(std::move(driver), count, options));
}

namespace internal {

// The staging slots are freed on the poller's thread, which must not outlast a process's last Gpu.
CudaGpu::~CudaGpu() {
  staging_ = nullptr;
  ReclaimWith(&CudaGpu::FenceAllReturned);
}

void CudaGpu::Reclaim() { ReclaimWith(&CudaGpu::FenceIfAllowed); }

void CudaGpu::ReclaimWith(bool (CudaGpu::*fence)()) {
  if (!Driver::CheckProcess().ok()) return;
  // In this order, because the owner of unused memory may hold a buffer that has been used.
  driver_->unused_memory().Flush();
  driver_->poller().Flush();
  // The owner of what a consumer has returned may be another export, so this can take a few rounds.
  constexpr int kMostRounds = 8;  // Other threads may go on returning memory for ever.
  for (int round = 0; round < kMostRounds && (this->*fence)(); ++round) driver_->poller().Flush();
  FlushAllocators();
}

void CudaGpu::ReleaseReturned() {
  if (Driver::CheckProcess().ok()) FenceAllReturned();
}

bool CudaGpu::FenceIfAllowed() {
  if (std::ranges::all_of(devices_, [](PerDevice& device) { return device.returned.empty(); }))
    return false;
  bool allowed = !options_.may_release_returned;
  if (!allowed) {
    GuardedInBackground("GpuOptions::may_release_returned",
                        [&] { allowed = options_.may_release_returned(); });
  }
  return allowed && FenceAllReturned();
}

void CudaGpu::ReclaimReady() {
  driver_->unused_memory().Flush();
  driver_->poller().FlushReady();
}

void CudaGpu::FlushAllocators() {
  for (const PerDevice& device : devices_) {
    std::unique_lock lock(mutex_);
    const Ref<PoolAllocator> allocator = device.allocator;
    lock.unlock();
    if (allocator) allocator->Flush();
  }
}

void CudaGpu::Defer(absl::AnyInvocable<void() &&> work) {
  driver_->WhenDone({}, [keep = driver_, work = std::move(work)](const absl::Status&) mutable {
    std::move(work)();
  });
}

// What is returned can keep the Gpu alive through its owner, so it must not be left to wait.
void CudaGpu::Detach() {
  if (--*num_runtimes_ != 0) return;
  FenceIfAllowed();
  FlushAllocators();
}

absl::StatusOr<Ref<DeviceFence>> CudaGpu::Fence(Device device) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> context, Context(device));
  const std::lock_guard lock(mutex_);
  Ref<DeviceFence>& fence = devices_[device.ordinal()].fence;
  if (!fence) {
    GW_ASSIGN_OR_RETURN(Ref<Stream> own, CreateCudaStream(context));
    fence = MakeRef<CudaDeviceFence>(context, std::move(own));
  }
  return fence;
}

void CudaGpu::TakeBack(Device device, Ref<Allocation> allocation, std::shared_ptr<void> outsider) {
  Defer([self = Ref<CudaGpu>::Share(this), device, allocation = std::move(allocation),
         outsider = std::move(outsider)]() mutable {
    const size_t held =
        self->devices_[device.ordinal()].returned.Add(std::move(allocation), std::move(outsider));
    if (held > self->options_.retained_bytes || *self->num_runtimes_ == 0) self->FenceIfAllowed();
  });
}

void CudaGpu::FenceReturned(Device device) {
  if (driver_->CtxRecordEvent != nullptr) FenceAndRelease(device);
}

bool CudaGpu::FenceAllReturned() {
  bool any = false;
  for (int ordinal = 0; ordinal < num_devices(); ++ordinal)
    any |= FenceAndRelease(Device::Gpu(ordinal));
  return any;
}

bool CudaGpu::FenceAndRelease(Device device) {
  ReturnedMemory& returned = devices_[device.ordinal()].returned;
  if (returned.empty()) return false;
  const absl::StatusOr<Ref<DeviceFence>> fence = Fence(device);
  const absl::Status status = fence.ok() ? returned.FenceAndRelease(**fence) : fence.status();
  if (status.ok() || (fence.ok() && Driver::IsLoss(status))) return true;
  ReportBackgroundError(Annotate(status, "cannot take back memory that was lent out"));
  return false;
}

absl::Status CudaGpu::Check(Device device) const {
  if (device.is_gpu() && device.ordinal() >= 0 && device.ordinal() < num_devices())
    return absl::OkStatus();
  return absl::NotFoundError(
      internal::Cat(device, " is not one of the GPUs, gpu:0 to gpu:", num_devices() - 1));
}

// Without concurrent access, the host faults on any managed memory while any kernel runs.
absl::Status CudaGpu::CheckManagedAccess(Device device) const {
  CUdevice handle = 0;
  GW_RETURN_IF_ERROR(GW_CUDA(*driver_, DeviceGet, &handle, device.ordinal()));
  int concurrent = 0;
  GW_RETURN_IF_ERROR(GW_CUDA(*driver_, DeviceGetAttribute, &concurrent,
                             CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, handle));
  if (concurrent != 0) return absl::OkStatus();
  return FailedPrecondition("the host cannot touch managed memory while ", device,
                            " runs a kernel. Use device or pinned memory.");
}

absl::StatusOr<Ref<CudaContext>> CudaGpu::Context(Device device) {
  GW_RETURN_IF_ERROR(Driver::CheckProcess());
  GW_RETURN_IF_ERROR(Check(device));
  const std::lock_guard lock(mutex_);
  Ref<CudaContext>& context = devices_[device.ordinal()].context;
  if (!context) {
    GW_ASSIGN_OR_RETURN(context, CudaContext::Retain(driver_, device.ordinal()));
  }
  return context;
}

absl::StatusOr<Ref<CudaContext>> CudaGpu::AnyContext() {
  {
    const std::lock_guard lock(mutex_);
    for (const PerDevice& device : devices_) {
      if (device.context) return device.context;
    }
  }
  return Context(Device::Gpu(0));
}

absl::StatusOr<const KernelModule*> CudaGpu::Kernels(Device device) {
  GW_ASSIGN_OR_RETURN(Ref<CudaContext> context, Context(device));
  const std::lock_guard lock(mutex_);
  std::unique_ptr<KernelModule>& kernels = devices_[device.ordinal()].kernels;
  if (!kernels) {
    GW_ASSIGN_OR_RETURN(kernels, KernelModule::Load(std::move(context)));
  }
  return kernels.get();
}

absl::StatusOr<StagingPool*> CudaGpu::Staging() {
  GW_ASSIGN_OR_RETURN(Ref<Allocator> pinned, PinnedAllocator());
  const std::lock_guard lock(mutex_);
  if (!staging_)
    staging_ = std::make_shared<StagingPool>(std::move(pinned), options_.staging_bytes);
  return staging_.get();
}

absl::StatusOr<bool> CudaGpu::EnablePeerAccess(Device reader, Device owner) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> from, Context(reader));
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> to, Context(owner));
  const std::lock_guard lock(mutex_);
  if (const auto known = peer_access_.find({reader, owner}); known != peer_access_.end())
    return known->second;
  int offered = 0;
  GW_RETURN_IF_ERROR(
      GW_CUDA(*driver_, DeviceCanAccessPeer, &offered, from->cu_device(), to->cu_device()));
  if (offered != 0) {
    GW_RETURN_IF_ERROR(from->Run([&]() -> absl::Status {
      const CUresult result = driver_->CtxEnablePeerAccess(to->native(), 0);
      if (result == CUDA_ERROR_TOO_MANY_PEERS || result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) {
        offered = 0;
        return absl::OkStatus();
      }
      if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        GW_RETURN_IF_ERROR(driver_->Check(result, "cuCtxEnablePeerAccess"));
      }
      if (to->pool() == nullptr) return absl::OkStatus();
      // That does not extend to memory pools.
      CUmemAccessDesc access{};
      access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      access.location.id = reader.ordinal();
      access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      return GW_CUDA(*driver_, MemPoolSetAccess, to->pool(), &access, 1);
    }));
  }
  return peer_access_[{reader, owner}] = offered != 0;
}

absl::StatusOr<std::string> CudaGpu::DeviceName(Device device) {
  GW_RETURN_IF_ERROR(Driver::CheckProcess());
  GW_RETURN_IF_ERROR(Check(device));
  CUdevice handle = 0;
  GW_RETURN_IF_ERROR(GW_CUDA(*driver_, DeviceGet, &handle, device.ordinal()));
  char name[256] = {};
  GW_RETURN_IF_ERROR(GW_CUDA(*driver_, DeviceGetName, name, sizeof(name) - 1, handle));
  return name;
}

absl::StatusOr<Ref<Stream>> CudaGpu::CreateStream(Device device) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> context, Context(device));
  return CreateCudaStream(context);
}

absl::StatusOr<Ref<Stream>> CudaGpu::AdoptStream(Device device, void* stream,
                                                 std::shared_ptr<void> owner) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> context, Context(device));
  return AdoptCudaStream(context, static_cast<CUstream>(stream), std::move(owner));
}

absl::StatusOr<Ref<Allocator>> CudaGpu::DeviceAllocator(Device device) {
  GW_ASSIGN_OR_RETURN(Ref<CudaContext> context, Context(device));
  const std::lock_guard lock(mutex_);
  Ref<PoolAllocator>& allocator = devices_[device.ordinal()].allocator;
  if (!allocator)
    allocator = MakeRef<PoolAllocator>(std::move(context), options_.retained_bytes, num_runtimes_);
  return Ref<Allocator>(allocator);
}

absl::StatusOr<Ref<Allocator>> CudaGpu::ManagedAllocator(Device device) {
  GW_ASSIGN_OR_RETURN(Ref<CudaContext> context, Context(device));
  GW_RETURN_IF_ERROR(CheckManagedAccess(device));
  return MakeHostVisibleAllocator(std::move(context), MemoryKind::kManaged);
}

absl::StatusOr<Ref<Allocator>> CudaGpu::PinnedAllocator() {
  GW_ASSIGN_OR_RETURN(Ref<CudaContext> context, AnyContext());
  return MakeHostVisibleAllocator(std::move(context), MemoryKind::kPinned);
}

absl::StatusOr<MemoryInfo> CudaGpu::Locate(const void* data, size_t size) {
  unsigned int type = 0;
  unsigned int managed = 0;
  int ordinal = 0;
  CUdeviceptr start = 0;
  size_t range = 0;
  CUpointer_attribute keys[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* values[] = {&type, &managed, &ordinal, &start, &range};
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> context, AnyContext());
  GW_RETURN_IF_ERROR(context->Run([&] {
    return GW_CUDA(*driver_, PointerGetAttributes, std::size(keys), keys, values,
                   DevicePointer(data));
  }));
  if (type == 0) {
    return InvalidArgument(absl::StrFormat("%p", data), " is not device, managed or pinned memory");
  }
  if (size > start + range - DevicePointer(data)) {
    return absl::OutOfRangeError(
        absl::StrFormat("%d bytes at %p run past the end of their allocation", size, data));
  }
  if (managed != 0) {
    const Device device = Device::Gpu(std::max(ordinal, 0));
    GW_RETURN_IF_ERROR(CheckManagedAccess(device));
    return MemoryInfo{device, MemoryKind::kManaged};
  }
  if (type == CU_MEMORYTYPE_HOST) return MemoryInfo{Device::Cpu(), MemoryKind::kPinned};
  return MemoryInfo{Device::Gpu(ordinal), MemoryKind::kDevice};
}

absl::Status CudaGpu::Copy(Stream& stream, const DenseTensor& from, const DenseTensor& to) {
  if (from.size_bytes() == 0) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const KernelModule* kernels, Kernels(stream.device()));
  const CopyPlan plan = CopyPlan::Between(from, to);
  const auto copy = [&] {
    return kernels->Copy(stream, plan, from.data(), const_cast<void*>(to.data()), 0, plan.count);
  };
  return stream
      .Submit({{from.buffer().get(), Access::kRead}, {to.buffer().get(), Access::kWrite}}, copy)
      .status();
}

absl::Status CudaGpu::Elementwise(Stream& stream, Arithmetic kernel, const DenseTensor& a,
                                  const DenseTensor& b, const DenseTensor& out) {
  if (out.num_elements() == 0) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const KernelModule* kernels, Kernels(stream.device()));
  const auto launch = [&] {
    return kernels->Elementwise(
        stream, kernel, static_cast<const float*>(a.data()), static_cast<const float*>(b.data()),
        static_cast<float*>(const_cast<void*>(out.data())), out.num_elements());
  };
  const BufferUse uses[] = {{a.buffer().get(), Access::kRead},
                            {b.buffer().get(), Access::kRead},
                            {out.buffer().get(), Access::kWrite}};
  return stream.Submit(uses, launch).status();
}

absl::Status CudaGpu::InContext(Device device, absl::FunctionRef<absl::Status()> function) {
  GW_ASSIGN_OR_RETURN(const Ref<CudaContext> context, Context(device));
  return context->RunForeign(function);
}

absl::Status CudaGpu::WaitForDevice(Device device) {
  const BlockingScope blocking;
  return InContext(device, [&] { return GW_CUDA_INSIST(*driver_, CtxSynchronize); });
}

void CudaGpu::Trim() {
  ReclaimWith(&CudaGpu::FenceAllReturned);
  const BlockingScope blocking;
  for (const PerDevice& device : devices_) {
    std::unique_lock lock(mutex_);
    const Ref<CudaContext> context = device.context;
    lock.unlock();
    if (!context) continue;
    const auto trim = [&]() -> absl::Status {
      GW_RETURN_IF_ERROR(GW_CUDA_INSIST(*driver_, CtxSynchronize));
      if (context->pool() == nullptr) return absl::OkStatus();
      return GW_CUDA_INSIST(*driver_, MemPoolTrimTo, context->pool(), 0);
    };
    context->RunRelaxed(trim).IgnoreError();
  }
}

}  // namespace internal
}  // namespace gangway
