#include "cuda_driver.h"

#include <dlfcn.h>
#include <link.h>

#include <set>
#include <string>

#include "gangway/sdk/cuda_loader.h"

namespace gangway::tf {
namespace {

constexpr int kSuccess = 0;        // CUDA_SUCCESS
constexpr int kDeviceOrdinal = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

}  // namespace

CudaDriver::CudaDriver(void* get_proc_address) {
  const sdk::CudaLoader loader(get_proc_address);
  loader.Find("cuPointerGetAttribute", pointer_get_attribute_);
  loader.Find("cuCtxGetCurrent", get_current_);
  loader.Find("cuCtxSetCurrent", set_current_);
}

std::vector<CudaDriver> CudaDriver::Loaded() {
  std::vector<std::string> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* names) {
        static_cast<std::vector<std::string>*>(names)->emplace_back(info->dlpi_name);
        return 0;
      },
      &libraries);

  std::set<void*> entry_points;
  for (const std::string& name : libraries) {
    void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    if (void* entry = dlsym(library, "cuGetProcAddress_v2")) entry_points.insert(entry);
    dlclose(library);
  }
  return {entry_points.begin(), entry_points.end()};
}

std::optional<int> CudaDriver::OrdinalOf(const void* pointer) const {
  int ordinal = -1;
  if (pointer_get_attribute_ == nullptr ||
      pointer_get_attribute_(&ordinal, kDeviceOrdinal, reinterpret_cast<uintptr_t>(pointer)) !=
          kSuccess ||
      ordinal < 0) {
    return std::nullopt;
  }
  return ordinal;
}

std::optional<void*> CudaDriver::CurrentContext() const {
  void* context = nullptr;
  if (get_current_ == nullptr || get_current_(&context) != kSuccess) return std::nullopt;
  return context;
}

}  // namespace gangway::tf
