#include "gpu.h"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "interpreter.h"

namespace gangway::python {
namespace {

// Guarded by the GIL, and never destroyed: threads may use a GPU while the process exits.
struct Opened {
  static Opened& Get() {
    static auto* const opened = new Opened;
    return *opened;
  }

  std::map<std::pair<pid_t, std::string>, Ref<Gpu>> by_process_and_driver;
  std::string why_unusable;
};

// On a thread of Python's, which can tell whether PyTorch is capturing. If it is, the memory waits
// for the next occasion.
void ReleaseReturnedUnlessCapturing() {
  try {
    RefuseCapture();
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    return;
  }
  const auto all = Opened::Get().by_process_and_driver;
  WithoutGil([&] {
    for (const auto& [key, gpu] : all) {
      if (gpu) gpu->ReleaseReturned();
    }
    return true;
  });
}

thread_local bool outside_capture = false;

bool MayReleaseReturned() {
  if (!outside_capture) ReleaseWithGil(ReleaseReturnedUnlessCapturing);
  return outside_capture;
}

}  // namespace

absl::Status SynchronizeOutsideCapture(Runtime& runtime) {
  const absl::Cleanup restore = [was = std::exchange(outside_capture, true)] {
    outside_capture = was;
  };
  return runtime.Synchronize();
}

Ref<Gpu> OpenGpu() {
  const char* variable = std::getenv("GANGWAY_CUDA_DRIVER");
  const std::string named = variable != nullptr ? variable : "";
  Opened& opened = Opened::Get();
  Ref<Gpu>& known = opened.by_process_and_driver[{getpid(), named}];
  if (known) return known;
  absl::StatusOr<Ref<Gpu>> gpu =
      WithoutGil([] { return Gpu::Open({.may_release_returned = MayReleaseReturned}); });
  if (gpu.ok()) return known = known ? known : *gpu;
  if (!named.empty()) Raise(gpu.status(), PyExc_RuntimeError);
  if (absl::IsUnavailable(gpu.status()) || absl::IsUnimplemented(gpu.status())) return nullptr;
  opened.why_unusable = internal::Cat("Gangway cannot use the GPU: ", gpu.status().message());
  // A forked child, such as a data loader's worker, did not expect to have its parent's.
  const bool forked = opened.by_process_and_driver.begin()->first.first != getpid() ||
                      opened.by_process_and_driver.rbegin()->first.first != getpid();
  if (!forked && PyErr_WarnEx(PyExc_RuntimeWarning, opened.why_unusable.c_str(), 2) != 0)
    throw nb::python_error();
  return nullptr;
}

const std::string& WhyNoGpu() { return Opened::Get().why_unusable; }

void RefuseCapture() {
  static nb::handle refuse;  // An initialiser's lock could deadlock with the GIL.
  if (!refuse)
    refuse = nb::object(nb::module_::import_("gangway._hooks").attr("refuse_capture")).release();
  refuse();
}

}  // namespace gangway::python
