// The devices of one added kind, as one runtime has them.
#ifndef GANGWAY_GPU_RUNTIME_INTERNAL_ADDED_DEVICES_H_
#define GANGWAY_GPU_RUNTIME_INTERNAL_ADDED_DEVICES_H_

#include <memory>

#include "gangway/device_kind.h"
#include "gangway/registry.h"
#include "host_runtime/internal/memory/mirror.h"
#include "registry/internal/environment.h"

namespace gangway::internal {

class AddedDriver;

class AddedDevices final : public RefCounted, public DeviceBackend {
 public:
  static absl::Status Check(const DeviceKind& kind);
  // For a kind that has passed that. It must not be used once `environment` has gone.
  AddedDevices(DeviceKind kind, const Environment& environment);
  ~AddedDevices() override;

  // For a device of an added kind that the table has.
  static AddedDevices& Of(const DeviceTable& table, Device device) {
    return static_cast<AddedDevices&>(*table.BackendOf(device));
  }
  // Adds dense_device's conversions, which serve every added kind.
  static absl::Status AddConversions(Registry& registry);

  bool shares_memory() const { return shares_memory_; }
  bool queues_work() const { return queues_work_; }
  // Buffer::Adopt, for a handle to this kind's memory.
  absl::StatusOr<Ref<Buffer>> Adopt(Device device, void* handle, size_t size, bool read_only,
                                    std::shared_ptr<void> owner) const;

  // ---- In added/mirroring.cc ----

  // After these, that side may use the buffer as it has said, until the other is asked for. They
  // count what has to move, and fail if that is not allowed.
  absl::Status ToHost(const ConversionContext& context, const BufferUse& use, bool may_copy);
  absl::Status ToDevice(const ConversionContext& context, const BufferUse& use, bool may_copy);

  // Copy between tensors of one dtype and shape, by whichever side of a mirror is current. The
  // caller counts the copy.
  absl::Status Upload(const ConversionContext& context, const DenseTensor& host,
                      const DenseTensor& to);
  absl::Status Download(const ConversionContext& context, const DenseTensor& from,
                        const DenseTensor& host);
  absl::Status Copy(const ConversionContext& context, const DenseTensor& from,
                    const DenseTensor& to) override;

  // ---- In added/added_devices.cc ----

  // Notes queued work that writes `bytes`, and waits so that at most about `limit` are unfinished.
  absl::Status Throttle(const ConversionContext& context, Ref<Event> work, size_t bytes,
                        size_t limit);

  absl::StatusOr<Ref<Stream>> CreateStream(Device device) override;
  absl::StatusOr<Ref<Allocator>> DeviceAllocator(Device device) override;
  absl::StatusOr<Ref<Allocator>> ManagedAllocator(Device device) override {
    return DeviceAllocator(device);
  }
  void Reclaim() override;
  void ReclaimReady() override {}
  void Trim() override { Reclaim(); }

  // For the runtime's end. Streams outlive it, and then move no more bytes.
  void Close();

 private:
  class OwnStream;

  absl::Status GiveHandle(const ConversionContext& context, const Buffer& buffer);
  absl::Status Move(const Buffer& buffer, Mirror::Side to, OpCounters* op, bool may_copy);
  void CopyOnHost(const DenseTensor& from, const DenseTensor& to) const;

  const Ref<AddedDriver> driver_;
  const Environment& environment_;
  const bool shares_memory_;
  const bool queues_work_;
  ConversionCounters& to_host_;
  ConversionCounters& to_device_;
  std::atomic<bool> closed_{false};

  std::mutex throttle_mutex_;
  Ref<Event> milestone_;
  size_t bytes_since_milestone_ = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_INTERNAL_ADDED_DEVICES_H_
