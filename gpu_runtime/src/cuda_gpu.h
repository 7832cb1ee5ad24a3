// The Gpu, on the CUDA driver. It sets each device up when that is first used.
#ifndef GANGWAY_GPU_RUNTIME_SRC_CUDA_GPU_H_
#define GANGWAY_GPU_RUNTIME_SRC_CUDA_GPU_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda_allocator.h"
#include "device_fence.h"
#include "gpu_runtime/internal/gpu_backend.h"
#include "host_runtime/internal/memory/buffer_state.h"
#include "kernel_module.h"
#include "staging.h"

namespace gangway::internal {

class CudaGpu final : public GpuBackend {
 public:
  CudaGpu(std::shared_ptr<Driver> driver, int num_devices, GpuOptions options)
      : driver_(std::move(driver)), options_(std::move(options)), devices_(num_devices) {}
  ~CudaGpu() override;

  const std::string& driver() const override { return driver_->name(); }
  int num_devices() const override { return static_cast<int>(devices_.size()); }
  absl::StatusOr<std::string> DeviceName(Device device) override;
  absl::StatusOr<Ref<Stream>> CreateStream(Device device) override;
  absl::StatusOr<Ref<Stream>> AdoptStream(Device device, void* stream,
                                          std::shared_ptr<void> owner) override;
  absl::StatusOr<Ref<Allocator>> DeviceAllocator(Device device) override;
  absl::StatusOr<Ref<Allocator>> ManagedAllocator(Device device) override;
  absl::StatusOr<Ref<Allocator>> PinnedAllocator() override;
  absl::StatusOr<MemoryInfo> Locate(const void* data, size_t size) override;
  void Reclaim() override;
  void ReleaseReturned() override;

  absl::Status AddConversions(Registry& registry) override;
  absl::Status Copy(const ConversionContext& context, const DenseTensor& from,
                    const DenseTensor& to) override {
    GW_ASSIGN_OR_RETURN(const Ref<Stream> stream, context.stream());
    return Copy(*stream, from, to);
  }
  absl::Status Copy(Stream& stream, const DenseTensor& from, const DenseTensor& to);
  absl::Status Elementwise(Stream& stream, Arithmetic kernel, const DenseTensor& a,
                           const DenseTensor& b, const DenseTensor& out) override;
  void Attach() override { ++*num_runtimes_; }
  void Detach() override;
  void KeepStreams() override { driver_->keeps_streams = true; }
  absl::StatusOr<Ref<DeviceFence>> Fence(Device device) override;
  void TakeBack(Device device, Ref<Allocation> allocation, std::shared_ptr<void> outsider) override;
  void FenceReturned(Device device) override;
  absl::Status InContext(Device device, absl::FunctionRef<absl::Status()> function) override;
  absl::Status WaitForDevice(Device device) override;
  void ReclaimReady() override;
  void Defer(absl::AnyInvocable<void() &&> work) override;
  void Trim() override;
  void ReportBackgroundError(const absl::Status& error) override {
    driver_->ReportBackgroundError(error);
  }
  void* get_proc_address() const override {
    return reinterpret_cast<void*>(driver_->get_proc_address());
  }

  // What these return lives as long as the Gpu.
  absl::StatusOr<Ref<CudaContext>> Context(Device device);
  absl::StatusOr<const KernelModule*> Kernels(Device device);
  absl::StatusOr<StagingPool*> Staging();
  // Whether `reader` can access `owner`'s memory directly. Turns that on if the driver offers it.
  absl::StatusOr<bool> EnablePeerAccess(Device reader, Device owner);

 private:
  struct PerDevice {
    Ref<CudaContext> context;
    std::unique_ptr<KernelModule> kernels;
    Ref<PoolAllocator> allocator;
    Ref<DeviceFence> fence;
    ReturnedMemory returned;
  };

  absl::Status Check(Device device) const;
  // These return whether there was any memory to fence.
  bool FenceAllReturned();
  bool FenceIfAllowed();
  void ReclaimWith(bool (CudaGpu::*fence)());
  bool FenceAndRelease(Device device);
  void FlushAllocators();
  absl::Status CheckManagedAccess(Device device) const;
  // One that is in use if there is any, so that no device gets a context that it does not need.
  absl::StatusOr<Ref<CudaContext>> AnyContext();

  const std::shared_ptr<Driver> driver_;
  const GpuOptions options_;

  const std::shared_ptr<std::atomic<int>> num_runtimes_ = std::make_shared<std::atomic<int>>(0);

  std::mutex mutex_;
  std::vector<PerDevice> devices_;
  std::shared_ptr<StagingPool> staging_;
  std::map<std::pair<Device, Device>, bool> peer_access_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_CUDA_GPU_H_
