// Moves bytes between the host and an added device: see host_runtime/internal/memory/mirror.h.
#include "added_driver.h"
#include "gpu_runtime/internal/added_devices.h"
#include "host_runtime/internal/kernels/copy_plan.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "registry/internal/router.h"

namespace gangway::internal {
namespace {

using Side = Mirror::Side;

// The bytes of its buffer from a tensor's first element to its last.
struct Extent {
  explicit Extent(const DenseTensor& tensor)
      : offset(tensor.byte_offset()), size(tensor.size_bytes()) {
    if (tensor.layout().is_compact()) return;
    const int64_t element = BitWidth(tensor.dtype()) / 8;
    offset += tensor.layout().begin_offset() * element;
    size = (tensor.layout().end_offset() - tensor.layout().begin_offset()) * element;
  }

  size_t offset;
  size_t size;
};

// New host memory for just those bytes, laid out alike.
absl::StatusOr<DenseTensor> StandInFor(const DenseTensor& tensor) {
  const Extent extent(tensor);
  GW_ASSIGN_OR_RETURN(Ref<Buffer> bytes, Buffer::Allocate(extent.size));
  return DenseTensor::Create(std::move(bytes), tensor.dtype(), tensor.layout(),
                             tensor.byte_offset() - extent.offset);
}

bool BothCompact(const DenseTensor& a, const DenseTensor& b) {
  return a.layout().is_compact() && b.layout().is_compact();
}

absl::Status CopyIn(const AddedDriver& driver, const Buffer& to, size_t offset, const void* from,
                    size_t size) {
  return driver.Call(to.device(), "copy_in", driver.kind.copy_in, to.device().ordinal(),
                     to.handle(), offset, from, size);
}

absl::Status CopyOut(const AddedDriver& driver, const Buffer& from, size_t offset, const void* to,
                     size_t size) {
  return driver.Call(from.device(), "copy_out", driver.kind.copy_out, from.device().ordinal(),
                     from.handle(), offset, const_cast<void*>(to), size);
}

template <typename Source>
auto CopyToDevice(const DeviceTable& table) {
  return [&table](const Source& tensor,
                  const ConversionContext& context) -> absl::StatusOr<DenseDeviceTensor> {
    GW_ASSIGN_OR_RETURN(DenseTensor made, context.Allocate(tensor.dtype(), tensor.shape()));
    GW_RETURN_IF_ERROR(AddedDevices::Of(table, context.device()).Copy(context, tensor, made));
    return DenseDeviceTensor::From(std::move(made));
  };
}

}  // namespace

absl::Status AddedDevices::Move(const Buffer& buffer, Side to, OpCounters* op, bool may_copy) {
  Mirror& mirror = *buffer.allocation()->mirror();
  const std::lock_guard lock(mirror.mutex);
  if (mirror.stale != to) return absl::OkStatus();
  const bool down = to == Side::kHost;
  const CopyReason reason = down ? CopyReason::kNoDeviceKernel : CopyReason::kWriteBack;
  if (!may_copy) {
    return FailedPrecondition(buffer.size(), " bytes would have to move ", down ? "from " : "to ",
                              buffer.device(), ", whose memory the host cannot address (",
                              Name(reason), "). Allow copies.");
  }
  ConversionCounters& row = down ? to_host_ : to_device_;
  TraceSpan span(environment_.tracer, TraceCategory::kCopy, down ? "to_mirror" : "from_mirror");
  if (span.recording()) {
    span.Note("device", buffer.device().ToString());
    span.Note("bytes", buffer.size());
    span.Note("reason", Name(reason));
  }
  const Stopwatch stopwatch;
  GW_RETURN_IF_ERROR((down ? CopyOut : CopyIn)(*driver_, buffer, 0, buffer.data(), buffer.size()));
  row.ns.Add(stopwatch.ElapsedNs());
  row.RecordCopy(reason, buffer.size(), op);
  mirror.stale = Side::kNeither;
  return absl::OkStatus();
}

absl::Status AddedDevices::ToHost(const ConversionContext& context, const BufferUse& use,
                                  bool may_copy) {
  const Buffer& buffer = *use.buffer;
  Mirror* mirror = buffer.allocation()->mirror();
  if (mirror == nullptr) return context.WaitOnHost(buffer, use.access);
  if (mirror->foreign) {
    return FailedPrecondition("someone outside Gangway has the handle to this memory on ",
                              buffer.device(), ". Use a copy of it.");
  }
  if (mirror->stale == Side::kHost) {
    GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kRead));
    GW_RETURN_IF_ERROR(Move(buffer, Side::kHost, context.op(Trusted()), may_copy));
  }
  if (use.access == Access::kWrite) mirror->stale = Side::kDevice;
  return absl::OkStatus();
}

absl::Status AddedDevices::GiveHandle(const ConversionContext& context, const Buffer& buffer) {
  Mirror& mirror = *buffer.allocation()->mirror();
  if (mirror.handle != nullptr) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const auto usual, environment_.devices->Get(buffer.device()));
  return context.WithRoom(Trusted(), buffer.device(), [&]() -> absl::Status {
    const std::lock_guard lock(mirror.mutex);
    if (mirror.handle != nullptr) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(mirror.handle, usual.allocator->Allocate(buffer.size(), nullptr));
    mirror.late_allocator = usual.allocator;
    return absl::OkStatus();
  });
}

absl::Status AddedDevices::ToDevice(const ConversionContext& context, const BufferUse& use,
                                    bool may_copy) {
  const Buffer& buffer = *use.buffer;
  Mirror* mirror = buffer.allocation()->mirror();
  if (mirror == nullptr) return absl::OkStatus();
  GW_RETURN_IF_ERROR(GiveHandle(context, buffer));
  if (mirror->stale == Side::kDevice) {
    // Earlier kernels may still be reading what is there.
    GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kWrite));
    GW_RETURN_IF_ERROR(Move(buffer, Side::kDevice, context.op(Trusted()), may_copy));
  }
  if (use.access == Access::kWrite) mirror->stale = Side::kHost;
  return absl::OkStatus();
}

void AddedDevices::CopyOnHost(const DenseTensor& from, const DenseTensor& to) const {
  const CopyPlan plan = CopyPlan::Between(from, to);
  plan.Run(environment_.cpu, from.data(), const_cast<void*>(to.data()), 0, plan.count);
}

absl::Status AddedDevices::Upload(const ConversionContext& context, const DenseTensor& host,
                                  const DenseTensor& to) {
  if (to.size_bytes() == 0) return absl::OkStatus();
  const Buffer& buffer = *to.buffer();
  Mirror* mirror = buffer.allocation()->mirror();
  GW_RETURN_IF_ERROR(context.WaitOnHost(*host.buffer(), Access::kRead));
  // The rest of the buffer is then only on the host.
  const bool by_mirror = mirror != nullptr && mirror->stale == Side::kDevice &&
                         (to.size_bytes() < buffer.size() || !to.layout().is_compact());
  if (!by_mirror) GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kWrite));
  if (mirror == nullptr || by_mirror) return CopyOnHost(host, to), absl::OkStatus();

  GW_RETURN_IF_ERROR(GiveHandle(context, buffer));
  const Extent extent(to);
  absl::StatusOr<DenseTensor> staged;
  if (!BothCompact(host, to)) {
    GW_ASSIGN_OR_RETURN(staged, StandInFor(to));
    // What lies between its elements is to stay as it is.
    if (!to.layout().is_compact()) {
      GW_RETURN_IF_ERROR(
          CopyOut(*driver_, buffer, extent.offset, staged->buffer()->data(), extent.size));
    }
    CopyOnHost(host, *staged);
  }
  absl::Status status = CopyIn(*driver_, buffer, extent.offset,
                               staged.ok() ? staged->buffer()->data() : host.data(), extent.size);
  // After a failure the old values stand, if the host has them.
  mirror->stale = status.ok() || mirror->stale == Side::kHost ? Side::kHost : Side::kDevice;
  return status;
}

absl::Status AddedDevices::Download(const ConversionContext& context, const DenseTensor& from,
                                    const DenseTensor& host) {
  if (from.size_bytes() == 0) return absl::OkStatus();
  const Buffer& buffer = *from.buffer();
  const Mirror* mirror = buffer.allocation()->mirror();
  const bool on_host = mirror != nullptr && mirror->stale != Side::kHost && !mirror->foreign;
  if (!on_host) GW_RETURN_IF_ERROR(context.WaitOnHost(buffer, Access::kRead));
  if (mirror == nullptr || on_host) return CopyOnHost(from, host), absl::OkStatus();

  const Extent extent(from);
  if (BothCompact(from, host))
    return CopyOut(*driver_, buffer, extent.offset, host.data(), extent.size);
  GW_ASSIGN_OR_RETURN(const DenseTensor staged, StandInFor(from));
  GW_RETURN_IF_ERROR(
      CopyOut(*driver_, buffer, extent.offset, staged.buffer()->data(), extent.size));
  CopyOnHost(staged, host);
  return absl::OkStatus();
}

absl::Status AddedDevices::Copy(const ConversionContext& context, const DenseTensor& from,
                                const DenseTensor& to) {
  if (from.buffer()->allocation()->mirror() == nullptr) return Upload(context, from, to);
  GW_ASSIGN_OR_RETURN(const auto staged, DenseHostTensor::Allocate(from.dtype(), from.shape()));
  GW_RETURN_IF_ERROR(Download(context, from, staged));
  return Upload(context, staged, to);
}

absl::Status AddedDevices::AddConversions(Registry& registry) {
  const DeviceTable& table = *registry.router().environment().devices;
  GW_RETURN_IF_ERROR(
      registry.Add("copy_on_device", Cost::kCopy, CopyToDevice<DenseDeviceTensor>(table)));
  GW_RETURN_IF_ERROR(
      registry.Add("host_to_device", Cost::kTransfer, CopyToDevice<DenseHostTensor>(table)));
  GW_RETURN_IF_ERROR(registry.Add(
      "device_to_host", Cost::kTransfer,
      [&table](const DenseDeviceTensor& tensor,
               const ConversionContext& context) -> absl::StatusOr<DenseHostTensor> {
        GW_ASSIGN_OR_RETURN(DenseTensor made, context.Allocate(tensor.dtype(), tensor.shape()));
        GW_RETURN_IF_ERROR(Of(table, tensor.device()).Download(context, tensor, made));
        return DenseHostTensor::From(std::move(made));
      }));
  // The planner sends only managed memory through these two.
  GW_RETURN_IF_ERROR(
      registry.Add("shared_to_host", Cost::kShare,
                   [](const DenseDeviceTensor& tensor,
                      const ConversionContext& context) -> absl::StatusOr<DenseHostTensor> {
                     GW_RETURN_IF_ERROR(context.WaitOnHost(*tensor.buffer(), Access::kRead));
                     tensor.buffer()->allocation()->set_aliased_on_host();
                     return DenseHostTensor::From(tensor);
                   }));
  return registry.Add("shared_to_device", Cost::kShare,
                      [](const DenseHostTensor& tensor, const ConversionContext& /*context*/) {
                        return DenseDeviceTensor::From(tensor);
                      });
}

}  // namespace gangway::internal
