// The library's errors name their remedies in C++. This gives them in C.
#include "absl/strings/str_replace.h"
#include "c_objects.h"

namespace gangway::internal {

[[gnu::cold]] gw_status ToC(const absl::Status& error) {
  return {
      error.raw_code(),
      absl::StrReplaceAll(error.message(),
                          {{"CopyPolicy::kAlways", "GW_COPY_ALWAYS"},
                           {"CopyPolicy::kIfNeeded", "GW_COPY_IF_NEEDED"},
                           {"CopyPolicy::kNever", "GW_COPY_NEVER"},
                           {"add it to Policy::", "add it to gw_runtime_options."},
                           {"set Policy::allow_host_placement", "clear GW_FORBID_HOST_PLACEMENT"},
                           {"KernelOptions::replace", "GW_KERNEL_REPLACES"},
                           {"KernelOptions::writes", "gw_kernel.writes"},
                           {". Set ConversionOptions::replace to take its place", ""},
                           {"Set Policy::allow_host_syncs", "Clear GW_FORBID_HOST_SYNCS"},
                           {"set Policy::allow_host_syncs", "clear GW_FORBID_HOST_SYNCS"},
                           {"Runtime::AddDevice", "a gw_device_kind"},
                           {"RuntimeOptions::gpu", "gw_runtime_options.cuda_driver"},
                           {"Runtime::LoadPlugin", "gw_runtime_load_plugin"},
                           {"Runtime::Get", "gw_tensor_borrow_legacy"},
                           {", or call Runtime::ResumeAfterFork", ""},
                           {", or use gangway/views.h", ""},
                           {"Registry::Add", "gw_runtime_register"}})};
}

}  // namespace gangway::internal
