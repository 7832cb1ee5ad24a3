#include "devices.h"

#include "host_runtime/internal/memory/guarded_stream.h"

namespace gangway::internal {

Devices::Devices(Ref<Gpu> gpu)
    : gpu_(Ref<GpuBackend>::Adopt(static_cast<GpuBackend*>(gpu.Release()))),
      resources_(gpu_ ? gpu_->num_devices() : 0) {}

absl::Status Devices::Use(Ref<Stream> stream) {
  if (!stream->device().is_gpu())
    return InvalidArgument("RuntimeOptions::streams has one for the host, which has no stream");
  GW_RETURN_IF_ERROR(Check(stream->device()));
  Resources& resources = resources_[stream->device().ordinal()];
  resources.stream = std::move(stream);
  return absl::OkStatus();
}

absl::Status Devices::Use(Ref<Allocator> allocator) {
  GW_RETURN_IF_ERROR(Check(allocator->info().device));
  Resources& resources = resources_[allocator->info().device.ordinal()];
  resources.allocator = std::move(allocator);
  return absl::OkStatus();
}

absl::StatusOr<Devices::Resources> Devices::Get(Device device) {
  if (!device.is_gpu()) return InvalidArgument("the host has no stream");
  GW_RETURN_IF_ERROR(Check(device));
  const std::lock_guard lock(mutex_);
  Resources& resources = resources_[device.ordinal()];
  if (!resources.stream) {
    GW_ASSIGN_OR_RETURN(resources.stream, gpu_->CreateStream(device));
  }
  if (!resources.allocator) {
    GW_ASSIGN_OR_RETURN(resources.allocator, gpu_->DeviceAllocator(device));
  }
  return resources;
}

absl::StatusOr<Ref<Stream>> Devices::StreamOf(Device device, const CallOptions& options) {
  if (options.stream && options.stream->device() == device) return options.stream;
  GW_ASSIGN_OR_RETURN(Resources resources, Get(device));
  return std::move(resources.stream);
}

absl::Status Devices::Synchronize() {
  absl::Status status;
  if (made_.inherited()) return status;
  for (const Resources& resources : resources_) {
    std::unique_lock lock(mutex_);
    const Ref<Stream> stream = resources.stream;
    lock.unlock();
    if (stream) status.Update(GuardedSynchronize(*stream));
  }
  return status;
}

}  // namespace gangway::internal
