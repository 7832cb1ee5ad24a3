#include "device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "bridge/plugins/torch/error.h"
#include "device_memory.h"

namespace gangway::pytorch {
namespace {

void CheckRoomForDevice() {
  if (registered_device.table != nullptr) {
    Fail(GW_ALREADY_EXISTS, "Gangway has registered ", registered_device.table->name,
         " already, and PyTorch has room for one such device in a process");
  }
  const c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
  if (c10::is_privateuse1_backend_registered() || at::isPrivateUse1HooksRegistered() ||
      c10::impl::hasDeviceGuardImpl(c10::kPrivateUse1) ||
      c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key) ||
      std::ranges::any_of(
          dispatcher.getRegistrationsForDispatchKey(key),
          [](const c10::OperatorName& op) { return op.name.starts_with("aten::"); })) {
    Fail(GW_ALREADY_EXISTS, "another extension holds PrivateUse1, as ",
         c10::get_privateuse1_backend(),
         ", and PyTorch has room for one such device in a process. Do not load that extension.");
  }
}

void CheckDeviceName(const std::string& name) {
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != std::string::npos)
    Fail(GW_INVALID_ARGUMENT, "PyTorch takes only lower-case letters and underscores in its name");
  for (const char* taken : {"cpu", "cuda", "hip", "meta", "mps", "mtia", "xpu"}) {
    if (name == taken) Fail(GW_INVALID_ARGUMENT, "PyTorch has a device of that name");
  }
}

}  // namespace

void AddDevice(Interception& interception, gw_framework_device& table) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  CheckRoomForDevice();
  CheckDeviceName(table.name);
  c10::register_privateuse1_backend(table.name);
  registered_device = {&table, &interception};
  RegisterMemory();
  RegisterHooks();
  RegisterOps();
  RegisterAutocast();
}

}  // namespace gangway::pytorch
