// gangway ops: which ops are native, and which fall back.
#include <fnmatch.h>

#include <iostream>

#include "host_runtime/internal/base/text.h"
#include "loading.h"

namespace gangway::cli {
namespace {

std::string NativeKernels(const OpInfo& op) {
  std::vector<std::string> kinds = op.native_on_added;
  if (op.native_on_gpu) kinds.insert(kinds.begin(), "gpu");
  if (op.native_on_host) kinds.insert(kinds.begin(), "host");
  return kinds.empty() ? "-" : internal::Join(kinds, ", ");
}

Exit RunOps(const Arguments& arguments) {
  std::string pattern = arguments.operands.empty() ? "*" : arguments.operands.front();
  if (pattern.find_first_of("*?[") == std::string::npos) pattern = internal::Cat("*", pattern, "*");
  const auto runtime = RuntimeFor(arguments, nullptr);
  if (!runtime.ok()) return Failure(internal::MessageOf(runtime.status()));

  std::vector<std::vector<std::string>> rows = {{"op", "native on", "falls back to"}};
  int native = 0;
  int fallback = 0;
  int refused = 0;
  for (const OpInfo& op : (*runtime)->ListOps()) {
    if (fnmatch(pattern.c_str(), op.name.c_str(), FNM_CASEFOLD) != 0) continue;
    rows.push_back(
        {op.name, NativeKernels(op),
         op.fallback.ok() ? op.plugin : internal::Cat("- (", op.fallback.message(), ")")});
    ++(NativeKernels(op) != "-" ? native : op.fallback.ok() ? fallback : refused);
  }
  if (rows.size() == 1) {
    return Failure(internal::Cat("no op matches ", pattern,
                                 ". `gangway info` shows the plugins and their prefixes."));
  }
  PrintTable(rows);
  std::cout << '\n'
            << native << " native, " << fallback << " by fallback, " << refused << " refused\n";
  return Exit::kSuccess;
}

}  // namespace

Command OpsCommand() {
  return {
      "ops",
      "[PATTERN]",
      "show which ops are native and which fall back",
      R"(Shows the ops whose names contain PATTERN, or match it if it has a shell wildcard. Case is ignored.
The native kernels are Gangway's own and those of --kernels. A call that one declines falls back.

  gangway ops relu
  gangway ops 'aten::add*'

The exit status is 1 if no op matches.
)",
      {kPluginOption, kKernelsOption},
      RunOps};
}

}  // namespace gangway::cli
