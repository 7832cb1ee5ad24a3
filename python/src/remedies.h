// The remedies that the library's errors name, as a Python caller would apply them.
#ifndef GANGWAY_PYTHON_SRC_REMEDIES_H_
#define GANGWAY_PYTHON_SRC_REMEDIES_H_

#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"
#include "gpu.h"
#include "host_runtime/internal/base/text.h"

namespace gangway::python {

// Whether an op failed because the caller shares an argument's memory.
inline bool IsAboutSharing(std::string_view message) {
  return internal::Contains(message, "(writable)") ||
         internal::Contains(message, "could not follow a move");
}

inline std::string InPythonTerms(std::string_view given) {
  std::string message(given);
  if (!WhyNoGpu().empty())
    absl::StrReplaceAll({{"Give it one with RuntimeOptions::gpu.", WhyNoGpu()}}, &message);
  return absl::StrReplaceAll(
      message, {{"CopyPolicy::kAlways", "copy=True"},
                {"CopyPolicy::kIfNeeded", "copy=None"},
                {"CopyPolicy::kNever", "copy=False"},
                {"Set KernelOptions::replace", "Pass replace=True"},
                {" in an opaque tensor", ""},
                {"call Runtime::ResumeAfterFork", "fork while no op or thread is using it"},
                {", or use gangway/views.h", ", or index the Tensor"},
                {"Get it again with Runtime::Get", "Convert it again"},
                {". Register one with Registry::Add", ""},
                {"Policy::", "the runtime's "},
                {"Runtime::AddDevice", "load_kernels()"},
                {"RuntimeOptions::gpu", "a CUDA driver, or GANGWAY_CUDA_DRIVER=simulated"}});
}

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_REMEDIES_H_
