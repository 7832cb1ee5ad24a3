// Registers a gw_kernel_library, and loads one from a file.
#include "c_library.h"

#include <filesystem>

#include "bridge/internal/front_end.h"
#include "host_runtime/internal/base/shared_library.h"

namespace gangway {
namespace internal {
namespace {

// Gives the names of its ops.
absl::StatusOr<std::vector<std::string>> Register(Core& core, const gw_kernel_library& library) {
  GW_RETURN_IF_ERROR(core.CheckProcess());
  if (library.abi_version == 0)
    return InvalidArgument("set its abi_version to GW_KERNEL_ABI_VERSION");
  if (library.abi_version > GW_KERNEL_ABI_VERSION) {
    return FailedPrecondition("it has ABI version ", library.abi_version, ", and this Gangway has ",
                              GW_KERNEL_ABI_VERSION, ". Build it against this Gangway's headers.");
  }
  if ((library.num_kernels != 0 && library.kernels == nullptr) ||
      (library.num_devices != 0 && library.devices == nullptr) ||
      (library.num_types != 0 && library.types == nullptr) ||
      (library.num_conversions != 0 && library.conversions == nullptr)) {
    return InvalidArgument("one of its arrays is null, and has a size");
  }
  const absl::Span<const gw_device_kind> devices(library.devices, library.num_devices);
  std::vector<DeviceKind> kinds;
  for (const gw_device_kind& each : devices)
    GW_RETURN_IF_ERROR(core.CheckNewKind(kinds.emplace_back(DeviceKindFromC(each))));
  std::vector<OpTable::NewKernel> kernels;
  std::set<std::string> names;
  for (const gw_kernel& kernel : absl::MakeSpan(library.kernels, library.num_kernels)) {
    KernelOptions options = {.on_gpu = (kernel.flags & GW_KERNEL_ON_GPU) != 0,
                             .replace = (kernel.flags & GW_KERNEL_REPLACES) != 0,
                             .device = kernel.device != nullptr ? kernel.device : ""};
    if (!options.device.empty() &&
        std::ranges::count(kinds, options.device, &DeviceKind::name) == 0)
      GW_RETURN_IF_ERROR(
          core.CheckKindForKernel(kernel.op != nullptr ? kernel.op : "", options.device));
    for (size_t i = 0; i < 64; ++i) {
      if ((kernel.writes >> i & 1) != 0) options.writes.push_back(i);
    }
    kernels.push_back({kernel.op != nullptr ? kernel.op : "", KernelFromC(core, kernel), options});
    names.emplace(CanonicalName(kernels.back().op));
  }
  GW_RETURN_IF_ERROR(core.ops.AddKernels(std::move(kernels), [&] {
    for (const gw_device_kind& each : devices) GW_RETURN_IF_ERROR(OpenDeviceKind(each));
    for (DeviceKind& kind : kinds) GW_RETURN_IF_ERROR(core.AddKind(std::move(kind)).status());
    for (const gw_tensor_type& type : absl::MakeSpan(library.types, library.num_types))
      GW_RETURN_IF_ERROR(AddTypeFromC(core, type));
    for (const gw_conversion& each : absl::MakeSpan(library.conversions, library.num_conversions))
      GW_RETURN_IF_ERROR(AddConversionFromC(core, each));
    return absl::OkStatus();
  }));
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<const gw_kernel_library*> OpenKernelLibrary(const std::string& given) {
  namespace fs = std::filesystem;
  static auto& loaded = *new std::map<fs::path, fs::file_time_type>;
  static std::mutex mutex;
  std::error_code error;
  const fs::path path = given.find('\0') == std::string::npos ? fs::canonical(given, error) : "";
  if (!fs::is_regular_file(path, error)) return absl::NotFoundError("there is no such file");
  const fs::file_time_type written = fs::last_write_time(path, error);
  const std::lock_guard lock(mutex);
  // The loader would hand back the old code.
  if (loaded.contains(path) && loaded[path] != written) {
    return FailedPrecondition(
        "it has changed since this process loaded it. Start a new process, or give the new one "
        "another name.");
  }
  GW_ASSIGN_OR_RETURN(void* entry, LoadSymbol(path, "gw_get_kernels"));
  loaded[path] = written;
  const gw_kernel_library* library = reinterpret_cast<decltype(&gw_get_kernels)>(entry)();
  if (library == nullptr) return FailedPrecondition("gw_get_kernels returned null");
  return library;
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<std::string>> Runtime::LoadKernels(const std::string& path) {
  using Names = absl::StatusOr<std::vector<std::string>>;
  auto names = internal::Guarded<Names>([&]() -> Names {
    GW_RETURN_IF_ERROR(core_->CheckProcess());
    GW_ASSIGN_OR_RETURN(const gw_kernel_library* library, internal::OpenKernelLibrary(path));
    return internal::Register(*core_, *library);
  });
  if (!names.ok()) return internal::Annotate(names.status(), "cannot load the kernels of ", path);
  return names;
}

}  // namespace gangway

using gangway::internal::CallFromC;
using gangway::internal::Cleared;

gw_status* gw_runtime_register(gw_runtime* runtime, const gw_kernel_library* library) {
  return CallFromC(__func__, {runtime, library}, [&] {
    return gangway::internal::Register(gangway::FrontEnd(*runtime->runtime).core(), *library)
        .status();
  });
}

gw_status* gw_runtime_load_kernels(gw_runtime* runtime, const char* path) {
  return CallFromC(__func__, {runtime, path},
                   [&] { return runtime->runtime->LoadKernels(path).status(); });
}

gw_status* gw_tensor_from_object(gw_runtime* runtime, const char* type, void* object,
                                 const DLTensor* description, gw_tensor** tensor) {
  return CallFromC(__func__, {runtime, type, description, Cleared(tensor)}, [&]() -> absl::Status {
    gangway::internal::Core& core = gangway::FrontEnd(*runtime->runtime).core();
    GW_RETURN_IF_ERROR(core.CheckProcess());
    GW_ASSIGN_OR_RETURN(auto made,
                        gangway::internal::TensorOfObject(core, type, object, *description));
    *tensor = new gw_tensor(std::move(made));
    return absl::OkStatus();
  });
}

gw_status* gw_tensor_to_object(gw_runtime* runtime, const gw_tensor* tensor, const char* type,
                               const gw_call_options* options, gw_tensor** converted,
                               void** object) {
  const auto convert = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const auto settings, gangway::internal::FromC(options));
    GW_ASSIGN_OR_RETURN(auto result, runtime->runtime->Get(tensor->handle, type, settings));
    GW_ASSIGN_OR_RETURN(*object, gangway::internal::ObjectOf(result));
    *converted = new gw_tensor(std::move(result));
    return absl::OkStatus();
  };
  return CallFromC(__func__,
                   {runtime, tensor, type, Cleared(converted), static_cast<void*>(Cleared(object))},
                   convert);
}
