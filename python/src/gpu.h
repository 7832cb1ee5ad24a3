// The process's GPUs, as Python's runtimes have them.
#ifndef GANGWAY_PYTHON_SRC_GPU_H_
#define GANGWAY_PYTHON_SRC_GPU_H_

#include <string>

#include "gangway/gpu.h"
#include "gangway/runtime.h"

namespace gangway::python {

// The GPUs of the driver that GANGWAY_CUDA_DRIVER names, or of the system's, or else null.
// Raises if a driver that was named does not open, and warns of a GPU that cannot be used. Runtimes
// share them for good: closing them waits for the device, which a garbage collector must not do.
Ref<Gpu> OpenGpu();

// Empty unless OpenGpu has found a GPU that it cannot use.
const std::string& WhyNoGpu();

// Raises inside torch.cuda.graph, where an op would run now, and not when the graph is replayed.
void RefuseCapture();

// For a caller that has passed RefuseCapture. Any other Synchronize, such as that of a runtime that
// was dropped, leaves the release of returned memory to a thread that can look for a capture.
absl::Status SynchronizeOutsideCapture(Runtime& runtime);

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_GPU_H_
