// Checks and times native kernels on the calls that Runtime::StartCapture has saved. It needs no
// plugin.
#ifndef GANGWAY_REPLAY_H_
#define GANGWAY_REPLAY_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "gangway/runtime.h"

namespace gangway {

struct ReplayedOp {
  std::string name;
  bool has_kernel = false;
  // With a kernel, each of the calls has passed, been declined or been wrong.
  uint64_t calls = 0;
  uint64_t passed = 0;
  uint64_t declined = 0;
  uint64_t wrong = 0;
  // Of those that passed: the ones that were random or uninitialised, whose values cannot be
  // compared.
  uint64_t passed_without_values = 0;
  // Over the calls that passed: the kernel's best of a few runs, and the framework's one run when
  // it was captured.
  uint64_t kernel_ns = 0;
  uint64_t captured_ns = 0;
  std::set<std::string> reasons_for_declining;
  std::vector<Report::Mismatch> mismatches;
};

// In order of name. Fails, before it runs a kernel, if the folder is not a whole capture.
absl::StatusOr<std::vector<ReplayedOp>> Replay(Runtime& runtime, const std::string& folder);

}  // namespace gangway

#endif  // GANGWAY_REPLAY_H_
