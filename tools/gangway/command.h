// What a subcommand is: its name, its help, its options and its function.
#ifndef GANGWAY_TOOLS_GANGWAY_COMMAND_H_
#define GANGWAY_TOOLS_GANGWAY_COMMAND_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gangway::cli {

enum class Exit {
  kSuccess = 0,
  kFailure = 1,
  kUsage = 2,
  kIncomplete = 3,  // nothing failed, but not all that was asked for could run
};

struct Arguments {
  // The last value of an option, and all of them.
  std::optional<std::string> Last(const std::string& option) const;
  std::vector<std::string> All(const std::string& option) const;

  std::string command;
  std::vector<std::string> operands;
  std::map<std::string, std::vector<std::string>> options;
};

struct Command {
  struct Option {
    const char* name;
    const char* value;  // every option takes one
    const char* help;
  };

  const char* name;
  const char* operand;  // in brackets if it may be left out; empty if there is none
  const char* summary;
  const char* details;
  std::vector<Option> options;
  Exit (*run)(const Arguments&);
};

Command InfoCommand();
Command RoutesCommand();
Command OpsCommand();
Command CheckCommand();
Command ReplayCommand();

// Parses a subcommand's arguments, of which argv[0] is its name, and runs it or prints its help.
Exit Run(const Command& command, int argc, char** argv);

// These print to stderr.
void Warn(std::string_view message);
Exit Failure(std::string_view message);
Exit UsageError(std::string_view command, std::string_view message);

// Prints rows to stdout in aligned columns.
void PrintTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace gangway::cli

#endif  // GANGWAY_TOOLS_GANGWAY_COMMAND_H_
