#include "gpu.h"

namespace reference {

std::vector<std::shared_ptr<Gpu>> FindGpus(void* /*get_proc_address*/) { return {}; }

}  // namespace reference
