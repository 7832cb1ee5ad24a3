// libFuzzer's entry points. `--target=NAME` chooses the target: libFuzzer skips flags with two
// dashes.
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/strings/strip.h"
#include "tests/fuzz/fuzz.h"

namespace {

// Never destroyed: a framework's globals may go first.
const gangway::fuzz::Target* chosen_target = nullptr;

}  // namespace

// PyTorch's OpenMP runtime loses a block of its own, which no code of Gangway's allocates.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's name
extern "C" const char* __lsan_default_suppressions() { return "leak:___kmp_allocate_align"; }

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer declares it so
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  namespace fuzz = gangway::fuzz;
  const std::map<std::string_view, fuzz::Target (*)()> targets = {
      {"attributes", fuzz::AttributesTarget},
      {"device_names", fuzz::DeviceNamesTarget},
      {"dlpack", fuzz::DLPackTarget},
  };
  for (std::string_view argument : absl::MakeSpan(*argv, *argc)) {
    if (!absl::ConsumePrefix(&argument, "--target=") || !targets.contains(argument)) continue;
    chosen_target = new fuzz::Target(targets.at(argument)());
    return 0;
  }
  std::cerr << "Name a target with --target=. The targets are:";
  for (const auto& [name, make] : targets) std::cerr << ' ' << name;
  std::cerr << '\n';
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gangway::fuzz::Input input(data, size);
  (*chosen_target)(input);
  return 0;
}
