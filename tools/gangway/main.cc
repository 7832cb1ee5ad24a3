// The gangway command. It uses only the public API.
#include <unistd.h>

#include <iostream>

#include "command.h"
#include "host_runtime/internal/base/text.h"

namespace gangway::cli {
namespace {

void PrintCommands(const std::vector<Command>& commands) {
  std::cout << "usage: gangway COMMAND [OPTIONS]\n\ncommands:\n";
  std::vector<std::vector<std::string>> rows;
  rows.reserve(commands.size());
  for (const Command& command : commands) {
    rows.push_back({internal::Cat("  ", command.name, " ", command.operand), command.summary});
  }
  PrintTable(rows);
  std::cout << R"(
`gangway COMMAND --help` says more, and `gangway --version` gives the version.

environment:
  GANGWAY_PLUGIN_PATH  more folders to look for plugins in, with colons between
  GANGWAY_CUDA_DRIVER  the default of --driver, except for check

The exit status is 0 on success, 1 on failure and 2 for a wrong command line.
)";
}

// Returns only if it fails.
Exit RunInPython(int argc, char** argv) {
  std::vector<const char*> command = {"python3", "-m", "gangway"};
  command.insert(command.end(), argv + 1, argv + argc + 1);
  execvp(command[0], const_cast<char**>(command.data()));
  return Failure(internal::Cat(argv[1], " needs python3, with the package gangway"));
}

Exit Dispatch(int argc, char** argv) {
  if (argc < 2) return UsageError("", "give a command: info, routes, ops, check or replay");
  const std::vector commands = {InfoCommand(), RoutesCommand(), OpsCommand(), CheckCommand(),
                                ReplayCommand()};
  const std::string_view first = argv[1];
  for (const Command& command : commands) {
    if (first == command.name) return Run(command, argc - 1, argv + 1);
  }
  if (first == "profile" || first == "check-kernels" || first == "cflags")
    return RunInPython(argc, argv);
  if (first == "--help" || first == "-h" || first == "help") {
    PrintCommands(commands);
  } else if (first == "--version") {
    std::cout << "gangway " GANGWAY_VERSION "\n";
  } else {
    return UsageError("", internal::Cat("there is no command ", first));
  }
  return Exit::kSuccess;
}

}  // namespace
}  // namespace gangway::cli

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer cannot see the atomic reference count of a prebuilt abseil's statuses.
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*::Status::Unref\n"; }
#endif

int main(int argc, char** argv) {
  // TensorFlow would otherwise announce itself on stderr.
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", /*replace=*/0);
  gangway::cli::Exit status = gangway::cli::Dispatch(argc, argv);
  if (!std::cout.flush()) status = gangway::cli::Failure("cannot write to stdout");
  return static_cast<int>(status);
}
