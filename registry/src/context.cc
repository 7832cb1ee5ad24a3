#include "gangway/context.h"

#include "host_runtime/internal/memory/buffer_state.h"
#include "registry/internal/environment.h"

namespace gangway {

[[gnu::noinline]] absl::Status internal::CheckDevice(Device device, int num_gpus) {
  if (!device.is_gpu() || (device.ordinal() >= 0 && device.ordinal() < num_gpus)) {
    return absl::OkStatus();
  }
  if (num_gpus == 0) {
    return absl::NotFoundError(internal::Cat("there is no ", device,
                                             ": this runtime has no GPU. Give "
                                             "it one with RuntimeOptions::gpu."));
  }
  return absl::NotFoundError(
      internal::Cat("there is no ", device, ": the last GPU is gpu:", num_gpus - 1));
}

[[gnu::noinline]] absl::StatusOr<Ref<Stream>> ConversionContext::stream(Device device) const {
  if (stream_ && stream_->device() == device) return stream_;
  if (!device.is_gpu()) return absl::InvalidArgumentError("the host has no stream");
  GW_RETURN_IF_ERROR(environment_->Check(device));
  GW_ASSIGN_OR_RETURN(auto resources, environment_->gpu_resources(device));
  return std::move(resources.stream);
}

absl::StatusOr<DenseTensor> ConversionContext::Allocate(DType dtype, Dims shape,
                                                        Device device) const {
  const bool given = allocator_ && allocator_->info().device == device;
  if (device.is_gpu()) return AllocateOnGpu(dtype, shape, device, given ? allocator_ : nullptr);
  return DenseTensor::Allocate(dtype, shape, given ? allocator_ : environment_->host_allocator);
}

[[gnu::noinline]] absl::StatusOr<DenseTensor> ConversionContext::AllocateOnGpu(
    DType dtype, Dims shape, Device device, Ref<Allocator> allocator) const {
  GW_ASSIGN_OR_RETURN(const Ref<Stream> first_user, stream(device));
  if (!allocator) {
    GW_RETURN_IF_ERROR(environment_->Check(device));
    GW_ASSIGN_OR_RETURN(auto resources, environment_->gpu_resources(device));
    allocator = std::move(resources.allocator);
  }
  absl::StatusOr<DenseTensor> tensor =
      DenseTensor::Allocate(dtype, shape, allocator, first_user.get());
  if (absl::IsResourceExhausted(tensor.status()) && environment_->reclaim_ready) {
    environment_->reclaim_ready();
    tensor = DenseTensor::Allocate(dtype, shape, allocator, first_user.get());
  }
  if (!absl::IsResourceExhausted(tensor.status()) || !RecordHostSync().ok()) return tensor;
  if (environment_->reclaim) environment_->reclaim();
  return DenseTensor::Allocate(dtype, shape, allocator, first_user.get());
}

[[gnu::noinline]] absl::Status ConversionContext::CheckHostSyncAllowed(
    internal::Trusted /*key*/) const {
  if (!environment_->allow_host_syncs) {
    return absl::FailedPreconditionError(
        "the host would have to wait for the device, and this runtime forbids that. Keep the work "
        "on the device, or set Policy::allow_host_syncs.");
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status ConversionContext::RecordHostSync() const {
  GW_RETURN_IF_ERROR(CheckHostSyncAllowed(internal::Trusted()));
  counters_->RecordHostSync(op_);
  return absl::OkStatus();
}

absl::Status ConversionContext::WaitOnHost(const Buffer& buffer, Access access) const {
  return buffer.allocation()->on_device() ? WaitForDevices(buffer, access) : absl::OkStatus();
}

[[gnu::noinline]] absl::Status ConversionContext::WaitForDevices(const Buffer& buffer,
                                                                 Access access) const {
  GW_ASSIGN_OR_RETURN(const Events conflicts, buffer.allocation()->Conflicts(access, nullptr));
  if (conflicts.empty()) return absl::OkStatus();
  // Only a refusal asks the device, so that the count does not depend on timing.
  if (absl::Status counted = RecordHostSync(); !counted.ok()) {
    for (const Ref<Event>& conflict : conflicts) {
      GW_ASSIGN_OR_RETURN(const bool done, conflict->IsDone());
      if (!done) return counted;
    }
  }
  const internal::TraceSpan span(environment_->tracer, internal::TraceCategory::kWait, "host sync");
  for (const Ref<Event>& conflict : conflicts) GW_RETURN_IF_ERROR(conflict->Wait());
  return absl::OkStatus();
}

}  // namespace gangway
