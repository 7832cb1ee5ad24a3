// The kinds of device that a runtime has, and each device's default stream and allocator.
#ifndef GANGWAY_REGISTRY_INTERNAL_DEVICES_H_
#define GANGWAY_REGISTRY_INTERNAL_DEVICES_H_

#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

#include "gangway/context.h"
#include "host_runtime/internal/base/fork.h"

namespace gangway::internal {

// One kind of device: CUDA, or one that the embedder has added.
class DeviceBackend {
 public:
  virtual absl::StatusOr<Ref<Stream>> CreateStream(Device device) = 0;
  virtual absl::StatusOr<Ref<Allocator>> DeviceAllocator(Device device) = 0;
  // For memory that the host can address too.
  virtual absl::StatusOr<Ref<Allocator>> ManagedAllocator(Device device) = 0;
  // Between two tensors of one dtype and shape, on the context's device.
  virtual absl::Status Copy(const ConversionContext& context, const DenseTensor& from,
                            const DenseTensor& to) = 0;

  // Blocks until every buffer that has already lost its last reference has been given back.
  virtual void Reclaim() = 0;
  // The same for only the buffers that wait for no device work.
  virtual void ReclaimReady() = 0;
  // Reclaim, and then wait for the devices and return unused memory to the driver.
  virtual void Trim() = 0;

 protected:
  ~DeviceBackend() = default;
};

// Thread-safe. Finding a kind takes no lock.
class DeviceTable {
 public:
  struct Resources {
    Ref<Stream> stream;
    Ref<Allocator> allocator;
  };

  // `first` is the kind's first device. `owner` keeps `backend` alive.
  void Add(Device first, int count, DeviceBackend* backend, Ref<RefCounted> owner);

  // Says what is wrong with a device that does not exist.
  absl::Status Check(Device device) const {
    return device.is_host() || Has(device) ? absl::OkStatus() : Missing(device);
  }
  // The host, and then the rest in the order of their kinds.
  std::vector<Device> All() const;
  bool only_host() const { return newest_.load(std::memory_order_acquire) == nullptr; }
  // Of a device's kind. Null for the host, and for a kind that is not here.
  DeviceBackend* BackendOf(Device device) const {
    const Kind* kind = Find(device);
    return kind != nullptr ? kind->backend : nullptr;
  }

  // Replace a default. Only before the devices are in use.
  absl::Status Use(Ref<Stream> stream);
  absl::Status Use(Ref<Allocator> allocator);
  // Makes whichever default is missing.
  absl::StatusOr<Resources> Get(Device device);
  absl::StatusOr<Ref<Stream>> StreamOf(Device device, const CallOptions& options = {});

  // Waits for the default streams. A forked child has none.
  absl::Status Synchronize();
  // DeviceBackend::Reclaim, for every kind.
  void Reclaim();

 private:
  struct Kind {
    Device first;
    Ref<RefCounted> owner;
    DeviceBackend* backend;
    std::vector<Resources> resources;  // by ordinal
    Kind* older;
  };

  Kind* Find(Device device) const {
    Kind* kind = newest_.load(std::memory_order_acquire);
    while (kind != nullptr && kind->first.kind_number() != device.kind_number()) kind = kind->older;
    return kind;
  }
  bool Has(Device device) const {
    const Kind* kind = Find(device);
    return kind != nullptr && static_cast<size_t>(device.ordinal()) < kind->resources.size();
  }
  absl::Status Missing(Device device) const;

  const ForkStamp made_;
  std::mutex mutex_;
  std::deque<Kind> kinds_;
  std::atomic<Kind*> newest_{nullptr};
};

}  // namespace gangway::internal

#endif  // GANGWAY_REGISTRY_INTERNAL_DEVICES_H_
