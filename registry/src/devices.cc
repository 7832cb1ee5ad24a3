#include "registry/internal/devices.h"

#include <algorithm>

#include "host_runtime/internal/base/status.h"
#include "host_runtime/internal/memory/late_release.h"

namespace gangway::internal {

void DeviceTable::Add(Device first, int count, DeviceBackend* backend, Ref<RefCounted> owner) {
  const std::lock_guard lock(mutex_);
  newest_ = &kinds_.emplace_back(first, std::move(owner), backend, std::vector<Resources>(count),
                                 newest_.load());
}

[[gnu::cold, gnu::noinline]] absl::Status DeviceTable::Missing(Device device) const {
  const auto missing = [&](const auto&... why) {
    return absl::NotFoundError(Cat("there is no ", device, ": ", why...));
  };
  if (const Kind* kind = Find(device)) {
    return missing("the last ", device.is_gpu() ? "GPU" : "one", " is ", device.kind(), ":",
                   kind->resources.size() - 1);
  }
  if (device.is_gpu())
    return missing("this runtime has no GPU. Give it one with RuntimeOptions::gpu.");
  return missing(
      "this runtime has no device of that kind. Add it with Runtime::AddDevice, or use the runtime "
      "that has it.");
}

std::vector<Device> DeviceTable::All() const {
  std::vector<Device> all = {Device::Cpu()};
  for (const Kind* kind = newest_; kind != nullptr; kind = kind->older) {
    for (int i = 0; i < std::ssize(kind->resources); ++i)
      all.push_back(Device::Numbered(kind->first.kind_number(), i));
  }
  std::ranges::sort(all);
  return all;
}

absl::Status DeviceTable::Use(Ref<Stream> stream) {
  const Device device = stream->device();
  if (device.is_host())
    return InvalidArgument("RuntimeOptions::streams has one for the host, which has no stream");
  GW_RETURN_IF_ERROR(Check(device));
  Find(device)->resources[device.ordinal()].stream = std::move(stream);
  return absl::OkStatus();
}

absl::Status DeviceTable::Use(Ref<Allocator> allocator) {
  const Device device = allocator->info().device;
  GW_RETURN_IF_ERROR(Check(device));
  Find(device)->resources[device.ordinal()].allocator = std::move(allocator);
  return absl::OkStatus();
}

absl::StatusOr<DeviceTable::Resources> DeviceTable::Get(Device device) {
  if (device.is_host()) return InvalidArgument("the host has no stream");
  GW_RETURN_IF_ERROR(Check(device));
  Kind& kind = *Find(device);
  const std::lock_guard lock(mutex_);
  Resources& resources = kind.resources[device.ordinal()];
  if (!resources.stream) {
    GW_ASSIGN_OR_RETURN(resources.stream, kind.backend->CreateStream(device));
  }
  if (!resources.allocator) {
    GW_ASSIGN_OR_RETURN(resources.allocator, kind.backend->DeviceAllocator(device));
  }
  return resources;
}

absl::StatusOr<Ref<Stream>> DeviceTable::StreamOf(Device device, const CallOptions& options) {
  if (options.stream && options.stream->device() == device) return options.stream;
  GW_ASSIGN_OR_RETURN(Resources resources, Get(device));
  return std::move(resources.stream);
}

absl::Status DeviceTable::Synchronize() {
  absl::Status status;
  if (made_.inherited()) return status;
  for (const Kind* kind = newest_; kind != nullptr; kind = kind->older) {
    for (const Resources& resources : kind->resources) {
      std::unique_lock lock(mutex_);
      const Ref<Stream> stream = resources.stream;
      lock.unlock();
      if (stream) status.Update(GuardedSynchronize(*stream));
    }
  }
  return status;
}

void DeviceTable::Reclaim() {
  for (const Kind* kind = newest_; kind != nullptr; kind = kind->older) kind->backend->Reclaim();
}

}  // namespace gangway::internal
