#include "cuda_context.h"

#include "absl/cleanup/cleanup.h"

namespace gangway::internal {

absl::StatusOr<Ref<CudaContext>> CudaContext::Retain(std::shared_ptr<Driver> driver, int ordinal,
                                                     size_t retained_bytes) {
  auto self = Ref<CudaContext>::Adopt(new CudaContext(std::move(driver), ordinal));
  GW_RETURN_IF_ERROR(GW_CUDA(self->driver(), DeviceGet, &self->cu_device_, ordinal));
  CUcontext context = nullptr;
  GW_RETURN_IF_ERROR(GW_CUDA(self->driver(), DevicePrimaryCtxRetain, &context, self->cu_device_));
  self->context_ = context;
  GW_RETURN_IF_ERROR(self->Run([&] { return self->CreatePool(retained_bytes); }));
  return self;
}

// A pool of our own, so that its settings do not change the frameworks' use of the default one.
absl::Status CudaContext::CreatePool(size_t retained_bytes) {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_.ordinal();
  CUmemoryPool pool = nullptr;
  const CUresult created = driver().MemPoolCreate(&pool, &properties);
  if (created == CUDA_ERROR_NOT_SUPPORTED) return absl::OkStatus();
  GW_RETURN_IF_ERROR(driver().Check(created, "cuMemPoolCreate"));
  pool_ = pool;
  cuuint64_t threshold = retained_bytes;
  return GW_CUDA(driver(), MemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                 &threshold);
}

CudaContext::~CudaContext() {
  if (context_ == nullptr || !Driver::CheckProcess().ok()) return;
  Run([&] {
    for (CUevent event : spare_events_) GW_CUDA_INSIST(driver(), EventDestroy, event).IgnoreError();
    return pool_ != nullptr ? GW_CUDA_INSIST(driver(), MemPoolDestroy, pool_) : absl::OkStatus();
  }).IgnoreError();
  GW_CUDA_INSIST(driver(), DevicePrimaryCtxRelease, cu_device_).IgnoreError();
}

absl::Status CudaContext::Run(absl::FunctionRef<absl::Status()> function) const {
  GW_RETURN_IF_ERROR(Driver::CheckProcess());
  GW_RETURN_IF_ERROR(GW_CUDA_INSIST(driver(), CtxPushCurrent, context_));
  const absl::Cleanup restore = [&] {
    CUcontext popped = nullptr;
    GW_CUDA_INSIST(driver(), CtxPopCurrent, &popped).IgnoreError();
  };
  return function();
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
