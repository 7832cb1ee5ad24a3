// Runtime::AddDevice.
#include "bridge/src/dispatch/core.h"

namespace gangway {
namespace internal {

absl::Status Core::CheckNewKind(const DeviceKind& kind) const {
  absl::Status status = AddedDevices::Check(kind);
  if (status.ok() && host.devices->BackendOf(Device::Of(kind.name)) != nullptr)
    status = absl::AlreadyExistsError("this runtime has that kind already");
  return Annotate(status, "cannot add the device ", kind.name);
}

absl::StatusOr<Device> Core::AddKind(DeviceKind kind) {
  const std::lock_guard lock(kinds_mutex);
  GW_RETURN_IF_ERROR(CheckNewKind(kind));
  constexpr TensorType kType = kTypeOf<DenseDeviceTensor>;
  if (std::ranges::none_of(host.devices->All(), &Device::is_added)) {
    GW_RETURN_IF_ERROR(
        router().AddOwnType(kType, typeid(DenseDeviceTensor),
                            {.memory_kinds = {MemoryKind::kDevice, MemoryKind::kManaged},
                             .devices = std::vector<Device>(),
                             .dtypes = DenseDTypes()}));
    GW_RETURN_IF_ERROR(AddedDevices::AddConversions(registry));
  }
  const Device first = Device::Of(kind.name);
  const int count = kind.count;
  const auto added = MakeRef<AddedDevices>(std::move(kind), router().environment());
  GW_RETURN_IF_ERROR(router().Edit([&](Graph& graph) {
    host.devices->Add(first, count, added.get(), added);
    for (int i = 0; i < count; ++i)
      graph.AddDevice(kType, Device::Numbered(first.kind_number(), i));
    return absl::OkStatus();
  }));
  return first;
}

absl::Status Core::CheckKindForKernel(std::string_view op, std::string_view kind) const {
  std::set<std::string_view> kinds = {"gpu"};
  for (const Device device : host.devices->All()) kinds.insert(device.kind());
  if (kinds.contains(kind)) return absl::OkStatus();
  return absl::NotFoundError(
      Cat("the kernel for ", op, " is for ", kind,
          ", which is no kind of device here. Add that first. The kinds are: ", Join(kinds, ", ")));
}

}  // namespace internal

absl::StatusOr<Device> Runtime::AddDevice(DeviceKind kind) {
  GW_RETURN_IF_ERROR(core_->CheckProcess());
  return core_->AddKind(std::move(kind));
}

std::vector<Device> Runtime::ListDevices() const { return core_->host.devices->All(); }

}  // namespace gangway
