// gangway check: runs the conformance suite in child processes, and prints what each check found.
#include <dlfcn.h>

#include <filesystem>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "bridge/testing/device/checks.h"
#include "bridge/testing/plugin/child.h"
#include "bridge/testing/plugin/subject.h"
#include "loading.h"

namespace gangway::cli {
namespace {

using namespace testing;  // NOLINT(google-build-using-namespace): this file is its front end

// One line of the output.
struct Case {
  std::string name;
  void (*run)(const Subject&, Device);
  bool on_gpus;
};

std::vector<Case> CasesWith(std::string_view text) {
  std::vector<Case> cases;
  for (const auto& [group, checks] : {std::pair("abi: ", AbiChecks()),
                                      {"runtime: ", RuntimeChecks()},
                                      {"streams: ", StreamChecks()}}) {
    for (const auto& [name, scope, run] : checks) {
      const std::string full = internal::Cat(group, name);
      if (scope == Check::kEachDevice) {
        cases.push_back({full + ", on the host", run, false});
        cases.push_back({full + ", on GPUs", run, true});
      } else {
        cases.push_back({full, run, scope == Check::kEachGpu});
      }
    }
  }
  std::erase_if(cases, [&](const Case& each) { return !internal::Contains(each.name, text); });
  return cases;
}

void RunCase(const Subject& subject, const Case& each) {
  std::optional<Skip> skipped;
  try {
    if (!each.on_gpus) each.run(subject, Device::Cpu());
    for (const Device gpu : each.on_gpus ? subject.Gpus() : std::vector<Device>()) {
      const Subtask subtask(gpu);
      each.run(subject, gpu);
    }
  } catch (const Skip& skip) {
    skipped = skip;
  } catch (...) {
    Fail("an exception crossed the plugin ABI");
  }
  // A check that stopped early has still run the plugin, and the next must not get the blame.
  const std::string reports = subject.TakeStreamReports();
  Expect(reports.empty(), "its GPU work is wrong", reports);
  if (skipped) return Announce(skipped->verdict, skipped->reason);
  Announce(Verdict::kPassed);
}

absl::StatusOr<Subject> LoadSubject(const Arguments& arguments) {
  const std::optional<std::string> driver = arguments.Last(kDriverOption.name);
  Subject::Options options = {arguments.operands.front(),
                              OpenGpu({.driver = driver.value_or("simulated")})};
  if (!options.gpu.ok() && driver) return options.gpu.status();
  for (const std::string& setting : arguments.All("set")) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    options.settings[parts.first] = parts.second;
  }
  for (size_t role = 0; role < kRoles.size(); ++role)
    options.ops[role] = arguments.Last(kRoles[role].option);
  return Subject::Load(options);
}

// The child's side. Its first verdict is on loading the plugin.
void RunCases(const Arguments& arguments, absl::Span<const Case> cases) {
  const Subject subject = Ok(LoadSubject(arguments));
  SetWitness([&] { return subject.TakeStreamReports(); });
  Announce(Verdict::kPassed, internal::Cat("checking ", subject.type().name(), " (",
                                           subject.library.path, "), with the CUDA driver: ",
                                           subject.gpu ? subject.gpu->driver() : "none"));
  for (const Case& each : cases) RunCase(subject, each);
  SetWitness(nullptr);
}

// Its table, or null if it is no kernel library. It runs the library's code, so is for a child.
const gw_kernel_library* KernelLibraryAt(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return nullptr;
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "gw_get_kernels") : nullptr;
  return entry != nullptr ? reinterpret_cast<decltype(&gw_get_kernels)>(entry)() : nullptr;
}

bool IsKernelLibrary(const std::string& path) {
  bool is_one = false;
  const auto look = [&] {
    if (KernelLibraryAt(path) != nullptr) SendToParent("it is");
  };
  RunInChild(look, [&](std::string_view /*message*/) { is_one = true; }).IgnoreError();
  return is_one;
}

// The child's side, for the devices of a kernel library.
void RunDeviceChecks(const std::string& path, absl::Span<const DeviceCheck> checks) {
  const std::unique_ptr<Runtime> runtime = Ok(Runtime::Create());
  Ok(runtime->LoadKernels(path));
  const gw_kernel_library& library = *KernelLibraryAt(path);
  Expect(library.num_devices != 0, path,
         " adds no device. For its kernels, run gangway check-kernels.");
  const std::vector<Device> devices = runtime->ListDevices();
  Announce(Verdict::kPassed,
           internal::Cat("checking ", internal::Join(absl::MakeSpan(devices).subspan(1), ", "),
                         " (", path, ")"));
  for (const DeviceCheck& check : checks) {
    std::optional<Skip> skipped;
    bool ran = false;
    for (const gw_device_kind& kind : absl::MakeSpan(library.devices, library.num_devices)) {
      for (int32_t ordinal = 0; ordinal < std::max(kind.count, 1); ++ordinal) {
        try {
          const Subtask subtask(Device::Of(kind.name, ordinal));
          check.run({*runtime, kind, ordinal});
          ran = true;
        } catch (const Skip& skip) {
          skipped = skip;
        }
      }
    }
    ran ? Announce(Verdict::kPassed) : Announce(skipped->verdict, skipped->reason);
  }
}

struct Suite {
  std::string subject;
  std::vector<std::string> names;
  // In a child, from the case with that index on.
  std::function<void(size_t first)> run;
};

Suite SuiteFor(const Arguments& arguments, std::string_view only) {
  const std::string& operand = arguments.operands.front();
  std::vector<std::string> names;
  if (!IsKernelLibrary(operand)) {
    const std::vector<Case> cases = CasesWith(only);
    std::ranges::transform(cases, std::back_inserter(names), &Case::name);
    return {"plugin " + operand, std::move(names), [&arguments, cases](size_t first) {
              RunCases(arguments, absl::MakeSpan(cases).subspan(first));
            }};
  }
  std::vector<DeviceCheck> checks;
  for (const DeviceCheck& check : DeviceChecks()) {
    if (!internal::Contains(internal::Cat("device: ", check.name), only)) continue;
    checks.push_back(check);
    names.push_back(internal::Cat("device: ", check.name));
  }
  return {operand, std::move(names), [operand, checks](size_t first) {
            RunDeviceChecks(operand, absl::MakeSpan(checks).subspan(first));
          }};
}

// The parent's side.
class Supervisor {
 public:
  Supervisor(Suite suite, std::chrono::seconds patience)
      : suite_(std::move(suite)), patience_(patience) {}

  Exit Run() {
    while (next_ < suite_.names.size()) {
      RunChild();
      if (load_error_) return Failure(*load_error_);
    }
    const int not_run = counts_[Verdict::kNotRun];
    std::cout << '\n'
              << counts_[Verdict::kPassed] << " passed, " << counts_[Verdict::kFailed]
              << " failed, " << not_run + counts_[Verdict::kNotApplicable] << " not run ("
              << counts_[Verdict::kNotApplicable] << " do not apply)\n";
    if (counts_[Verdict::kFailed] != 0) return Exit::kFailure;
    return not_run != 0 ? Exit::kIncomplete : Exit::kSuccess;
  }

 private:
  // Runs the remaining cases, until one fails.
  void RunChild() {
    loaded_ = failed_ = false;
    const absl::Status ended =
        RunInChild([&] { suite_.run(next_); },
                   [&](std::string_view message) {
                     Receive(static_cast<Verdict>(message.front()), message.substr(1));
                   },
                   patience_);
    if (failed_) return;
    const std::string_view cause = ended.ok() ? "the process exited" : internal::MessageOf(ended);
    if (!loaded_) {
      load_error_ = internal::Cat("cannot load ", suite_.subject, ": ", cause);
    } else if (next_ < suite_.names.size() || !ended.ok()) {
      FinishCase(Verdict::kFailed, cause);
    }
  }

  void Receive(Verdict verdict, std::string_view detail) {
    if (failed_) return;
    failed_ = verdict == Verdict::kFailed;
    if (verdict == Verdict::kInProgress) {
      subtask_ = detail;
    } else if (std::exchange(loaded_, true)) {
      FinishCase(verdict, detail);
    } else if (failed_) {
      load_error_ = detail;
    } else if (next_ == 0) {
      std::cout << detail << "\n\n";
    }
  }

  void FinishCase(Verdict verdict, std::string_view detail) {
    constexpr std::string_view kIndent = "\n           ";
    const std::string name =
        next_ < suite_.names.size() ? suite_.names[next_++] : "the process ends cleanly";
    ++counts_[verdict];
    if (verdict == Verdict::kPassed) {
      std::cout << "ok       " << name;
    } else if (verdict == Verdict::kFailed) {
      std::cout << "FAILED   " << name << kIndent
                << (subtask_.empty() ? "" : internal::Cat("with ", subtask_, ": "))
                << absl::StrReplaceAll(std::string(detail), {{"\n", std::string(kIndent)}});
    } else {
      std::cout << "not run  " << name << " ("
                << (verdict == Verdict::kNotApplicable ? "does not apply: " : "") << detail << ")";
    }
    std::cout << '\n' << std::flush;
    subtask_.clear();
  }

  const Suite suite_;
  const std::chrono::seconds patience_;
  size_t next_ = 0;
  std::map<Verdict, int> counts_;
  std::optional<std::string> load_error_;

  // Of the current child.
  bool loaded_ = false;
  bool failed_ = false;
  std::string subtask_;
};

Exit RunCheck(const Arguments& arguments) {
  const std::string only = arguments.Last("only").value_or("");
  Suite suite = SuiteFor(arguments, only);
  if (suite.names.empty()) return UsageError(arguments.command, "no check's name contains " + only);
  for (const std::string& setting : arguments.All("set")) {
    if (internal::Contains(setting, "=")) continue;
    return UsageError(arguments.command, "--set takes KEY=VALUE, not " + setting);
  }
  constexpr int64_t kDay = 86'400;
  int64_t seconds = kDefaultPatience.count();
  if (const std::optional<std::string> timeout = arguments.Last("timeout");
      timeout && (!absl::SimpleAtoi(*timeout, &seconds) || seconds < 1 || seconds > kDay)) {
    return UsageError(arguments.command,
                      internal::Cat("--timeout takes 1 to ", kDay, " seconds, not ", *timeout));
  }
  return Supervisor(std::move(suite), std::chrono::seconds(seconds)).Run();
}

}  // namespace

Command CheckCommand() {
  std::vector<Command::Option> options;
  options.reserve(std::size(kRoles));
  for (const auto& [option, meaning] : kRoles) options.push_back({option, "OP", meaning});
  options.insert(options.end(),
                 {{"set", "KEY=VALUE", "one of the plugin's own settings; may be repeated"},
                  {"only", "TEXT", "run only the checks whose names contain this"},
                  {"timeout", "SECONDS", "fail a check that hangs for this long (default: 120)"},
                  kDriverOption});
  return {
      "check",
      "PLUGIN",
      "run the conformance suite on a plugin, or on a library's devices",
      R"(Runs the conformance suite on PLUGIN, a name or a library's path: through the plugin ABI, through a
Runtime, and on each GPU that it declares. The driver is the simulator, which checks stream order,
unless --driver names another. A crash or a hang fails one check, and the rest still run.

Some checks run an op. Name yours with the first five options, or give `none` if it has no such op.
Each op takes only tensors, by position. The ops of Gangway's own plugins need no naming.

  gangway check ./libgangway_mine.so --identity my.Identity --add my.Add --stateful my.Random \
    --add-in-place my.AddTo --transpose my.Transpose

If PLUGIN is a kernel library, it checks each device that the library adds.

The exit status is 0 if every check that applies passed, 1 if one failed, and 3 if none failed but
one that applies could not run.
)",
      std::move(options),
      RunCheck};
}

}  // namespace gangway::cli
