#include "gangway/context.h"

#include "host_runtime/internal/memory/buffer_state.h"
#include "registry/internal/environment.h"

namespace gangway {

[[gnu::noinline]] absl::StatusOr<Ref<Stream>> ConversionContext::stream(Device device) const {
  if (stream_ && stream_->device() == device) return stream_;
  return environment_->devices->StreamOf(device);
}

absl::StatusOr<DenseTensor> ConversionContext::Allocate(DType dtype, Dims shape,
                                                        Device device) const {
  const bool given = allocator_ && allocator_->info().device == device;
  if (!device.is_host()) return AllocateOn(device, dtype, shape, given ? allocator_ : nullptr);
  return DenseTensor::Allocate(dtype, shape, given ? allocator_ : environment_->host_allocator);
}

[[gnu::noinline]] absl::StatusOr<DenseTensor> ConversionContext::AllocateOn(
    Device device, DType dtype, Dims shape, Ref<Allocator> allocator) const {
  GW_ASSIGN_OR_RETURN(const Ref<Stream> own, stream(device));
  if (!allocator) {
    GW_ASSIGN_OR_RETURN(auto usual, environment_->devices->Get(device));
    allocator = std::move(usual.allocator);
  }
  // An added device's allocator is in no stream's order.
  Stream* first_user = device.is_added() ? nullptr : own.get();
  absl::StatusOr<DenseTensor> tensor;
  GW_RETURN_IF_ERROR(WithRoom(internal::Trusted(), device, [&] {
    tensor = DenseTensor::Allocate(dtype, shape, allocator, first_user);
    return tensor.status();
  }));
  return tensor;
}

absl::Status ConversionContext::WithRoom(internal::Trusted /*key*/, Device device,
                                         absl::FunctionRef<absl::Status()> allocate) const {
  absl::Status status = allocate();
  if (!absl::IsResourceExhausted(status)) return status;
  internal::DeviceBackend& backend = *environment_->devices->BackendOf(device);
  backend.ReclaimReady();
  status = allocate();
  if (!absl::IsResourceExhausted(status) || !RecordHostSync().ok()) return status;
  if (environment_->flush_loans) environment_->flush_loans();
  backend.Trim();
  return allocate();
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

absl::Status Decline(std::string_view reason) {
  return absl::UnimplementedError(reason.empty() ? "" : internal::Cat("declined: ", reason));
}

std::optional<std::string_view> ReasonForDeclining(const absl::Status& status) {
  constexpr std::string_view kPrefix = "declined: ";
  const std::string_view text = internal::MessageOf(status);
  if (!absl::IsUnimplemented(status) || !(text.empty() || text.starts_with(kPrefix)))
    return std::nullopt;
  return text.empty() ? text : text.substr(kPrefix.size());
}

}  // namespace gangway
