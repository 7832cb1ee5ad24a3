#include "command.h"

#include <getopt.h>

#include <algorithm>
#include <iostream>

#include "host_runtime/internal/base/text.h"

namespace gangway::cli {
namespace {

void PrintHelp(const Command& command) {
  std::cout << "usage: gangway " << command.name << " [OPTIONS]"
            << (*command.operand != '\0' ? " " : "") << command.operand << "\n\n"
            << command.details << "\noptions:\n";
  std::vector<std::vector<std::string>> rows;
  rows.reserve(command.options.size() + 1);
  for (const auto& [name, value, help] : command.options) {
    rows.push_back({internal::Cat("  --", name, " ", value), help});
  }
  rows.push_back({"  -h, --help", "show this"});
  PrintTable(rows);
}

}  // namespace

std::optional<std::string> Arguments::Last(const std::string& option) const {
  const std::vector<std::string> values = All(option);
  if (values.empty()) return std::nullopt;
  return values.back();
}

std::vector<std::string> Arguments::All(const std::string& option) const {
  const auto found = options.find(option);
  return found != options.end() ? found->second : std::vector<std::string>();
}

Exit Run(const Command& command, int argc, char** argv) {
  // Options with one code would make any shared prefix of theirs a valid abbreviation.
  constexpr int kFirstCode = 256;
  std::vector<option> known = {{"help", no_argument, nullptr, 'h'}};
  for (int code = kFirstCode; const Command::Option& each : command.options) {
    known.push_back({each.name, required_argument, nullptr, code++});
  }
  known.push_back({});

  Arguments arguments = {command.name};
  for (int code = 0; (code = getopt_long(argc, argv, ":h", known.data(), nullptr)) != -1;) {
    if (code == 'h') {
      PrintHelp(command);
      return Exit::kSuccess;
    }
    if (code == '?') {
      const std::string given = optopt != 0 && optopt != 'h'
                                    ? std::string{'-', static_cast<char>(optopt)}
                                    : argv[optind - 1];
      return UsageError(command.name, internal::Cat("there is no option ", given));
    }
    const char* name = command.options[(code == ':' ? optopt : code) - kFirstCode].name;
    if (code == ':' || *optarg == '\0') {
      return UsageError(command.name, internal::Cat("--", name, " needs a value"));
    }
    arguments.options[name].emplace_back(optarg);
  }
  arguments.operands.assign(argv + optind, argv + argc);

  const std::string_view operand = command.operand;
  const size_t most = operand.empty() ? 0 : 1;
  if (arguments.operands.size() > most) {
    return UsageError(command.name,
                      internal::Cat("unexpected argument ", arguments.operands[most]));
  }
  if (arguments.operands.size() < most && !operand.starts_with('[')) {
    return UsageError(command.name, internal::Cat(operand, " is missing"));
  }
  return command.run(arguments);
}

void Warn(std::string_view message) { std::cerr << "gangway: " << message << '\n'; }

Exit Failure(std::string_view message) {
  Warn(message);
  return Exit::kFailure;
}

Exit UsageError(std::string_view command, std::string_view message) {
  Warn(internal::Cat(message, ". See `gangway ", command, command.empty() ? "" : " ", "--help`."));
  return Exit::kUsage;
}

void PrintTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      std::cout << row[i] << std::string(widths[i] - row[i].size() + 2, ' ');
    }
    std::cout << row.back() << '\n';
  }
}

}  // namespace gangway::cli
