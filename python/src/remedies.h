// The remedies that the library's errors name, as a Python caller would apply them.
#ifndef GANGWAY_PYTHON_SRC_REMEDIES_H_
#define GANGWAY_PYTHON_SRC_REMEDIES_H_

#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"

namespace gangway::python {

inline std::string InPythonTerms(std::string_view message) {
  return absl::StrReplaceAll(
      message, {{"CopyPolicy::kAlways", "copy=True"},
                {"CopyPolicy::kIfNeeded", "copy=None"},
                {"Add a kernel, or add it to Policy::", "Add it to the runtime's "},
                {" in an opaque tensor", ""},
                {"call Runtime::ResumeAfterFork", "fork while no op or thread is using it"},
                {"Policy::", "the runtime's "},
                {"RuntimeOptions::gpu", "a CUDA driver, or GANGWAY_CUDA_DRIVER=simulated"}});
}

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_REMEDIES_H_
