// A PluggableDevice that gives a CPU-only TensorFlow "GPU" devices on the CUDA driver. Load it with
// TF_LoadPluggableDeviceLibrary before making a context. gpu.h lists its settings.
//
// It hides none of a caller's mistakes. It waits only for its own streams, and it has no memory
// pool, so the simulator sees every free.
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

// What TensorFlow's SP_Event points to. TensorFlow pools these for ever, so one holds a driver
// event only from its record until its completion is seen. Otherwise it would count as a leak.
struct SP_Event_st {
  std::mutex mutex;
  CUevent pending = nullptr;
};

namespace gangway::test_device {
namespace {

constexpr size_t kHostAlignment = 64;

Gpu& GpuOf(const SP_Device* device) { return *static_cast<Gpu*>(device->device_handle); }

CUdeviceptr Address(const SP_DeviceMemoryBase* memory) {
  return reinterpret_cast<CUdeviceptr>(memory->opaque);
}

// ---- Memory

void Allocate(const SP_Device* device, uint64_t size, int64_t /*space*/,
              SP_DeviceMemoryBase* memory) {
  const CurrentContext current(GpuOf(device));
  CUdeviceptr address = 0;
  if (size != 0 && Cuda().cuMemAlloc(&address, size) != CUDA_SUCCESS) address = 0;
  *memory = {.struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE,
             .opaque = reinterpret_cast<void*>(address),
             .size = address == 0 ? 0 : size};
}

// TensorFlow frees a buffer while kernels that use it are still queued, as its own pool allows. So
// the free follows all that is on TensorFlow's streams, and nothing on anyone else's.
void Deallocate(const SP_Device* device, SP_DeviceMemoryBase* memory) {
  if (memory->opaque == nullptr) return;
  Gpu& gpu = GpuOf(device);
  const CurrentContext current(gpu);
  const std::scoped_lock lock(gpu.mutex);
  CUevent event = nullptr;
  const bool has_event = Cuda().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS;
  for (CUstream stream : gpu.streams) {
    if (!has_event || Cuda().cuEventRecord(event, stream) != CUDA_SUCCESS ||
        Cuda().cuStreamWaitEvent(gpu.housekeeping, event, 0) != CUDA_SUCCESS) {
      Cuda().cuStreamSynchronize(stream);
    }
  }
  if (has_event) Cuda().cuEventDestroy(event);
  Cuda().cuMemFreeAsync(Address(memory), gpu.housekeeping);
}

// Pageable, because TensorFlow never gives host memory back, and pinned memory would count as a
// leak.
void* AllocateHost(const SP_Device* /*device*/, uint64_t size) {
  return std::aligned_alloc(kHostAlignment, (size / kHostAlignment + 1) * kHostAlignment);
}

TF_Bool MemoryUsage(const SP_Device* device, int64_t* free, int64_t* total) {
  const CurrentContext current(GpuOf(device));
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  if (Cuda().cuMemGetInfo(&free_bytes, &total_bytes) != CUDA_SUCCESS) return 0;
  *free = static_cast<int64_t>(free_bytes);
  *total = static_cast<int64_t>(total_bytes);
  return 1;
}

// ---- Streams and events

void CreateStream(const SP_Device* device, SP_Stream* stream, TF_Status* status) {
  Gpu& gpu = GpuOf(device);
  const CurrentContext current(gpu);
  CUstream created = nullptr;
  if (!Check(Cuda().cuStreamCreate(&created, CU_STREAM_NON_BLOCKING), status)) return;
  *stream = new SP_Stream_st{&gpu, created};
  const std::scoped_lock lock(gpu.mutex);
  gpu.streams.push_back(created);
}

void DestroyStream(const SP_Device* device, SP_Stream stream) {
  const std::unique_ptr<SP_Stream_st> owned(stream);
  Gpu& gpu = GpuOf(device);
  const CurrentContext current(gpu);
  const std::scoped_lock lock(gpu.mutex);
  std::erase(gpu.streams, stream->stream);
  Cuda().cuStreamDestroy(stream->stream);
}

void StreamStatus(const SP_Device* device, SP_Stream stream, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  const CUresult result = Cuda().cuStreamQuery(stream->stream);
  if (result != CUDA_ERROR_NOT_READY) Check(result, status);
}

void AwaitStream(const SP_Device* device, SP_Stream stream, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  Check(Cuda().cuStreamSynchronize(stream->stream), status);
}

void AwaitAllStreams(const SP_Device* device, TF_Status* status) {
  Gpu& gpu = GpuOf(device);
  const std::vector<CUstream> streams = [&] {
    const std::scoped_lock lock(gpu.mutex);
    return gpu.streams;
  }();
  const CurrentContext current(gpu);
  for (CUstream stream : streams) Check(Cuda().cuStreamSynchronize(stream), status);
  Check(Cuda().cuStreamSynchronize(gpu.housekeeping), status);
}

void Retire(SP_Event event) {
  if (event->pending != nullptr) Cuda().cuEventDestroy(std::exchange(event->pending, nullptr));
}

void DestroyEvent(const SP_Device* device, SP_Event event) {
  const std::unique_ptr<SP_Event_st> owned(event);
  const CurrentContext current(GpuOf(device));
  Retire(event);
}

void RecordEvent(const SP_Device* /*device*/, SP_Stream stream, SP_Event event, TF_Status* status) {
  const CurrentContext current(*stream->gpu);
  const std::scoped_lock lock(event->mutex);
  Retire(event);
  if (Check(Cuda().cuEventCreate(&event->pending, CU_EVENT_DISABLE_TIMING), status)) {
    Check(Cuda().cuEventRecord(event->pending, stream->stream), status);
  }
}

SE_EventStatus EventStatus(const SP_Device* device, SP_Event event) {
  const CurrentContext current(GpuOf(device));
  const std::scoped_lock lock(event->mutex);
  if (event->pending == nullptr) return SE_EVENT_COMPLETE;
  const CUresult result = Cuda().cuEventQuery(event->pending);
  if (result == CUDA_ERROR_NOT_READY) return SE_EVENT_PENDING;
  if (result != CUDA_SUCCESS) return SE_EVENT_ERROR;
  Retire(event);
  return SE_EVENT_COMPLETE;
}

void WaitForEvent(const SP_Device* /*device*/, SP_Stream stream, SP_Event event,
                  TF_Status* status) {
  const CurrentContext current(*stream->gpu);
  const std::scoped_lock lock(event->mutex);
  if (event->pending != nullptr) {
    Check(Cuda().cuStreamWaitEvent(stream->stream, event->pending, 0), status);
  }
}

void AwaitEvent(const SP_Device* device, SP_Event event, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  const std::scoped_lock lock(event->mutex);
  if (event->pending != nullptr && Check(Cuda().cuEventSynchronize(event->pending), status)) {
    Retire(event);
  }
}

void OrderStreams(const SP_Device* device, SP_Stream dependent, SP_Stream other,
                  TF_Status* status) {
  SP_Event_st event;
  RecordEvent(device, other, &event, status);
  if (TF_GetCode(status) == TF_OK) WaitForEvent(device, dependent, &event, status);
  const CurrentContext current(*other->gpu);
  Retire(&event);
}

TF_Bool QueueCallback(const SP_Device* device, SP_Stream stream, SE_StatusCallbackFn function,
                      void* argument) {
  using Callback = std::pair<SE_StatusCallbackFn, void*>;
  const auto run = [](void* data) {
    const std::unique_ptr<Callback> callback(static_cast<Callback*>(data));
    TF_Status* status = TF_NewStatus();
    callback->first(callback->second, status);
    TF_DeleteStatus(status);
  };
  const CurrentContext current(GpuOf(device));
  auto* callback = new Callback(function, argument);
  if (Cuda().cuLaunchHostFunc(stream->stream, run, callback) == CUDA_SUCCESS) return 1;
  delete callback;
  return 0;
}

// ---- Copies

void Download(const SP_Device* device, SP_Stream stream, void* to, const SP_DeviceMemoryBase* from,
              uint64_t size, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  Check(Cuda().cuMemcpyDtoHAsync(to, Address(from), size, stream->stream), status);
}

void Upload(const SP_Device* device, SP_Stream stream, SP_DeviceMemoryBase* to, const void* from,
            uint64_t size, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  Check(Cuda().cuMemcpyHtoDAsync(Address(to), from, size, stream->stream), status);
}

void Copy(const SP_Device* device, SP_Stream stream, SP_DeviceMemoryBase* to,
          const SP_DeviceMemoryBase* from, uint64_t size, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  Check(Cuda().cuMemcpyAsync(Address(to), Address(from), size, stream->stream), status);
}

template <auto kCopy, typename To, typename From>
void Blocking(const SP_Device* device, To to, From from, uint64_t size, TF_Status* status) {
  SP_Stream_st stream = {&GpuOf(device), GpuOf(device).housekeeping};
  kCopy(device, &stream, to, from, size, status);
  AwaitStream(device, &stream, status);
}

void Fill(const SP_Device* device, SP_Stream stream, SP_DeviceMemoryBase* memory, uint8_t byte,
          uint64_t size, TF_Status* status) {
  const CurrentContext current(GpuOf(device));
  Check(Cuda().cuMemsetD8Async(Address(memory), byte, size, stream->stream), status);
}

// For what TensorFlow requires in the table, but only XLA and autotuning call.
template <typename... Unused>
struct Refuse {
  static void Call(const SP_Device* /*device*/, Unused... /*unused*/, TF_Status* status) {
    TF_SetStatus(status, TF_UNIMPLEMENTED, "the test device has no timers or 32-bit fills");
  }
};

// ---- The tables

void CreateExecutor(const SP_Platform* /*platform*/, SE_CreateStreamExecutorParams* params,
                    TF_Status* /*status*/) {
  *params->stream_executor = {
      .struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = Allocate,
      .deallocate = Deallocate,
      .host_memory_allocate = AllocateHost,
      .host_memory_deallocate = [](const SP_Device*, void* memory) { std::free(memory); },
      .get_allocator_stats = [](const SP_Device*, SP_AllocatorStats*) -> TF_Bool { return 0; },
      .device_memory_usage = MemoryUsage,
      .create_stream = CreateStream,
      .destroy_stream = DestroyStream,
      .create_stream_dependency = OrderStreams,
      .get_stream_status = StreamStatus,
      .create_event = [](const SP_Device*, SP_Event* event,
                         TF_Status*) { *event = new SP_Event_st; },
      .destroy_event = DestroyEvent,
      .get_event_status = EventStatus,
      .record_event = RecordEvent,
      .wait_for_event = WaitForEvent,
      .create_timer = Refuse<SP_Timer*>::Call,
      .destroy_timer = [](const SP_Device*, SP_Timer) {},
      .start_timer = Refuse<SP_Stream, SP_Timer>::Call,
      .stop_timer = Refuse<SP_Stream, SP_Timer>::Call,
      .memcpy_dtoh = Download,
      .memcpy_htod = Upload,
      .memcpy_dtod = Copy,
      .sync_memcpy_dtoh = Blocking<Download>,
      .sync_memcpy_htod = Blocking<Upload>,
      .sync_memcpy_dtod = Blocking<Copy>,
      .block_host_for_event = AwaitEvent,
      .block_host_until_done = AwaitStream,
      .synchronize_all_activity = AwaitAllStreams,
      .mem_zero = [](const SP_Device* device, SP_Stream stream, SP_DeviceMemoryBase* memory,
                     uint64_t size,
                     TF_Status* status) { Fill(device, stream, memory, 0, size, status); },
      .memset = Fill,
      .memset32 = Refuse<SP_Stream, SP_DeviceMemoryBase*, uint32_t, uint64_t>::Call,
      .host_callback = QueueCallback,
  };
}

void CreateDevice(const SP_Platform* /*platform*/, SE_CreateDeviceParams* params,
                  TF_Status* /*status*/) {
  *params->device = {.struct_size = SP_DEVICE_STRUCT_SIZE,
                     .ordinal = params->ordinal,
                     .device_handle = &Gpus()[params->ordinal],
                     .hardware_name = "Gangway test device"};
}

}  // namespace
}  // namespace gangway::test_device

[[gnu::visibility("default")]] void SE_InitPlugin(SE_PlatformRegistrationParams* params,
                                                  TF_Status* /*status*/) {
  namespace device = gangway::test_device;
  device::Gpus();
  *params->platform = {
      .struct_size = SP_PLATFORM_STRUCT_SIZE, .name = "GANGWAY_TEST", .type = "GPU"};
  *params->platform_fns = {
      .struct_size = SP_PLATFORM_FNS_STRUCT_SIZE,
      .get_device_count = [](const SP_Platform*, int* count,
                             TF_Status*) { *count = static_cast<int>(device::Gpus().size()); },
      .create_device = device::CreateDevice,
      .destroy_device = [](const SP_Platform*, SP_Device*) {},
      .create_device_fns =
          [](const SP_Platform*, SE_CreateDeviceFnsParams* fns, TF_Status*) {
            *fns->device_fns = {.struct_size = SP_DEVICE_FNS_STRUCT_SIZE};
          },
      .destroy_device_fns = [](const SP_Platform*, SP_DeviceFns*) {},
      .create_stream_executor = device::CreateExecutor,
      .destroy_stream_executor = [](const SP_Platform*, SP_StreamExecutor*) {},
      .create_timer_fns =
          [](const SP_Platform*, SP_TimerFns* fns, TF_Status*) {
            *fns = {.struct_size = SP_TIMER_FNS_STRUCT_SIZE,
                    .nanoseconds = [](SP_Timer) -> uint64_t { return 0; }};
          },
      .destroy_timer_fns = [](const SP_Platform*, SP_TimerFns*) {},
  };
  params->destroy_platform = [](SP_Platform*) {};
  params->destroy_platform_fns = [](SP_PlatformFns*) {};
}
