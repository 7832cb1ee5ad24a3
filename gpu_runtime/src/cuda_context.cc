#include "cuda_context.h"

#include "absl/cleanup/cleanup.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::internal {
namespace {

thread_local const CudaContext* pushed_context = nullptr;
thread_local const CudaContext* foreign_context = nullptr;  // of the innermost RunForeign

}  // namespace

absl::StatusOr<Ref<CudaContext>> CudaContext::Retain(std::shared_ptr<Driver> driver, int ordinal) {
  auto self = Ref<CudaContext>::Adopt(new CudaContext(std::move(driver), ordinal));
  GW_RETURN_IF_ERROR(GW_CUDA(self->driver(), DeviceGet, &self->cu_device_, ordinal));
  CUcontext context = nullptr;
  GW_RETURN_IF_ERROR(GW_CUDA(self->driver(), DevicePrimaryCtxRetain, &context, self->cu_device_));
  self->context_ = context;
  GW_RETURN_IF_ERROR(self->Run([&] { return self->CreatePool(); }));
  return self;
}

// A pool of our own, so that its settings do not change the frameworks' use of the default one.
absl::Status CudaContext::CreatePool() {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_.ordinal();
  CUmemoryPool pool = nullptr;
  const CUresult created = driver().MemPoolCreate(&pool, &properties);
  if (created == CUDA_ERROR_NOT_SUPPORTED) return absl::OkStatus();
  GW_RETURN_IF_ERROR(driver().Check(created, "cuMemPoolCreate"));
  pool_ = pool;
  return absl::OkStatus();
}

CudaContext::~CudaContext() {
  if (context_ == nullptr || !Driver::CheckProcess().ok()) return;
  RunRelaxed([&] {
    for (CUevent event : spare_events_) GW_CUDA_INSIST(driver(), EventDestroy, event).IgnoreError();
    return pool_ != nullptr ? GW_CUDA_INSIST(driver(), MemPoolDestroy, pool_) : absl::OkStatus();
  }).IgnoreError();
  GW_CUDA_INSIST(driver(), DevicePrimaryCtxRelease, cu_device_).IgnoreError();
}

absl::Status CudaContext::Push(absl::FunctionRef<absl::Status()> function) const {
  GW_RETURN_IF_ERROR(Driver::CheckProcess());
  GW_RETURN_IF_ERROR(GW_CUDA_INSIST(driver(), CtxPushCurrent, context_));
  const absl::Cleanup restore = [this, outer = std::exchange(pushed_context, this)] {
    pushed_context = outer;
    CUcontext popped = nullptr;
    GW_CUDA_INSIST(driver(), CtxPopCurrent, &popped).IgnoreError();
  };
  return function();
}

absl::Status CudaContext::Run(absl::FunctionRef<absl::Status()> function) const {
  return pushed_context == this ? function() : Push(function);
}

absl::Status CudaContext::RunRelaxed(absl::FunctionRef<absl::Status()> function) const {
  return Run([&]() -> absl::Status {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const auto exchange = [&] {
      return GW_CUDA_INSIST(driver(), ThreadExchangeStreamCaptureMode, &mode);
    };
    GW_RETURN_IF_ERROR(exchange());
    const absl::Cleanup restore = [&] { exchange().IgnoreError(); };
    return function();
  });
}

absl::Status CudaContext::RunForeign(absl::FunctionRef<absl::Status()> function) const {
  if (foreign_context == this && pushed_context == this) return function();
  const absl::Cleanup leave = [outer = std::exchange(foreign_context, this)] {
    foreign_context = outer;
  };
  return Push([&] { return RunRelaxed(function); });
}

absl::Status CudaContext::CheckNotCapturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const auto ask = [&] {
    const CUresult result = driver().StreamIsCapturing(stream, &status);
    if (result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return result;
    status = CU_STREAM_CAPTURE_STATUS_ACTIVE;  // The default stream would join another's capture.
    return CUDA_SUCCESS;
  };
  GW_RETURN_IF_ERROR(driver().Insist(ask, "cuStreamIsCapturing"));
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return absl::OkStatus();
  return FailedPrecondition("the stream on ", device_,
                            " is being captured into a CUDA graph, which Gangway's work cannot "
                            "join. Do this before or after the capture.");
}

absl::StatusOr<CUevent> CudaContext::TakeEvent() {
  CUevent event = nullptr;
  if (const std::lock_guard lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
    return event;
  }
  GW_RETURN_IF_ERROR(GW_CUDA(driver(), EventCreate, &event, CU_EVENT_DISABLE_TIMING));
  return event;
}

void CudaContext::GiveEvent(CUevent event) {
  if (!Driver::CheckProcess().ok()) return;
  const std::lock_guard lock(mutex_);
  spare_events_.push_back(event);
}

}  // namespace gangway::internal
