// Takes the place of the CUDA sources in a build without them.
#include "gangway/gpu.h"

namespace gangway {

absl::StatusOr<Ref<Gpu>> Gpu::Open(const GpuOptions& /*options*/) {
  return absl::UnimplementedError("this Gangway has no GPU support. Build it with -Dcuda=enabled.");
}

}  // namespace gangway
