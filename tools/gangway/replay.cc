// gangway replay: checks and times a library's kernels on captured calls.
#include "gangway/replay.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "host_runtime/internal/base/status.h"
#include "loading.h"

namespace gangway::cli {
namespace {

constexpr Command::Option kToleranceOption = {
    "tolerance", "DTYPE=REL,ABS",
    "how far an element may be from the captured one; may be repeated"};

bool ParseTolerance(const std::string& text, std::map<DType, Tolerance>& tolerances) {
  const std::vector<std::string> parts = absl::StrSplit(text, absl::ByAnyChar("=,"));
  const std::optional<DType> dtype = DTypeNamed(parts[0]);
  return parts.size() == 3 && dtype && absl::SimpleAtod(parts[1], &tolerances[*dtype].relative) &&
         absl::SimpleAtod(parts[2], &tolerances[*dtype].absolute);
}

std::string Microseconds(uint64_t ns) {
  return absl::StrFormat("%.1f us", static_cast<double>(ns) / 1e3);
}

void PrintDetails(const ReplayedOp& op) {
  constexpr size_t kMostShown = 3;
  for (const std::string& reason : op.reasons_for_declining)
    std::cout << op.name << " declined" << (reason.empty() ? "" : ": ") << reason << '\n';
  if (op.passed_without_values != 0) {
    std::cout << op.name << ": " << op.passed_without_values
              << " passed on shapes and dtypes alone, being random or uninitialised\n";
  }
  for (size_t i = 0; i < std::min(op.mismatches.size(), kMostShown); ++i)
    std::cout << "wrong: " << op.mismatches[i].ToString() << '\n';
}

Exit PrintReplay(const std::vector<ReplayedOp>& ops, const std::set<std::string>& ported) {
  using internal::Cat;
  std::vector<std::vector<std::string>> rows = {
      {"op", "passed", "declined", "wrong", "kernel", "framework"}};
  ReplayedOp total;
  std::set<std::string> untried = ported;
  for (const ReplayedOp& op : ops) {
    total.calls += op.has_kernel ? 0 : op.calls;
    if (!op.has_kernel) continue;
    const bool timed = op.passed != 0;
    rows.push_back({op.name, Cat(op.passed), Cat(op.declined), Cat(op.wrong),
                    timed ? Microseconds(op.kernel_ns) : "-",
                    timed ? Microseconds(op.captured_ns) : "-"});
    total.passed += op.passed;
    total.declined += op.declined;
    total.wrong += op.wrong;
    if (op.passed + op.wrong != 0) untried.erase(op.name);
  }
  if (rows.size() > 1) PrintTable(rows);
  std::cout << '\n';
  std::ranges::for_each(ops, PrintDetails);
  if (!untried.empty())
    std::cout << "took no captured call: " << internal::Join(untried, ", ") << '\n';
  std::cout << total.passed << " passed, " << total.declined << " declined, " << total.wrong
            << " wrong, " << total.calls << " with no kernel\n";
  if (total.wrong != 0) return Exit::kFailure;
  return total.passed != 0 ? Exit::kSuccess : Exit::kIncomplete;
}

Exit RunReplay(const Arguments& arguments) {
  RuntimeOptions options = {.builtin_kernels = false};
  for (const std::string& text : arguments.All(kToleranceOption.name)) {
    if (!ParseTolerance(text, options.tolerances))
      return UsageError(arguments.command, internal::Cat(text, " is not like float32=1e-4,1e-5"));
  }
  const auto replay = [&]() -> absl::StatusOr<Exit> {
    GW_ASSIGN_OR_RETURN(options.gpu,
                        OpenGpu({.driver = arguments.Last(kDriverOption.name).value_or("none")}));
    GW_ASSIGN_OR_RETURN(const std::unique_ptr<Runtime> runtime, Runtime::Create(options));
    std::set<std::string> ported;
    for (const std::string& library : arguments.All(kKernelsOption.name)) {
      GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, runtime->LoadKernels(library));
      ported.insert(names.begin(), names.end());
    }
    GW_ASSIGN_OR_RETURN(const std::vector<ReplayedOp> ops,
                        Replay(*runtime, arguments.operands.front()));
    return PrintReplay(ops, ported);
  };
  const absl::StatusOr<Exit> status = replay();
  return status.ok() ? *status : Failure(internal::MessageOf(status.status()));
}

}  // namespace

Command ReplayCommand() {
  return {
      "replay",
      "FOLDER",
      "check and time kernels on captured calls",
      R"(Runs each call of a capture on its op's kernel, and compares that with the saved results. It needs
no framework. The times are for all the calls that passed: the kernel's best of a few runs, and the
framework's one run when it was captured. Kernels for GPUs run only with --driver.

  gangway replay calls --kernels libmine.so

The exit status is 1 if a kernel is wrong or the folder is not a whole capture, and 3 if no kernel
took any call.
)",
      {kKernelsOption, kToleranceOption, kDriverOption},
      RunReplay};
}

}  // namespace gangway::cli
