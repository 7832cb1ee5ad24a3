// Runtime::FindDevice finds a device for exactly the names that spell one.
#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tests/fuzz/fuzz.h"

namespace gangway::fuzz {
namespace {

constexpr std::string_view kNameWords[] = {
    "/",       ":",    "0",         "1",        "2",
    "-",       "job",  "localhost", "cpu",      "gpu",
    "GPU",     "cuda", "device:",   "/replica", "/job:localhost",
    "/task:0",
};

// The grammar, written as a list of what each part may be.
std::optional<Device> DeviceSpelled(std::string_view name) {
  if (name == "cpu") return Device::Cpu();
  if (name == "cuda:0" || name == "cuda:1") return Device::Gpu(name.back() - '0');
  if (name.starts_with("gpu:") && absl::StrContains(name, '/')) return std::nullopt;
  std::vector<std::string_view> parts = absl::StrSplit(absl::StripPrefix(name, "/"), '/');
  for (const std::string_view known : {"job:localhost", "replica:0", "task:0"}) {
    if (const auto part = std::ranges::find(parts, known); part != parts.end()) parts.erase(part);
  }
  if (parts.size() != 1) return std::nullopt;
  for (const Device device : {Device::Cpu(), Device::Gpu(0), Device::Gpu(1)}) {
    if (absl::EqualsIgnoreCase(absl::StripPrefix(parts[0], "device:"), device.ToString()))
      return device;
  }
  return std::nullopt;
}

}  // namespace

Target DeviceNamesTarget() {
  return [subject = std::make_shared<Subject>()](Input& input) {
    std::string name;
    for (int words = input.ConsumeIntegralInRange(0, 15); words > 0; --words)
      name += Word(input, kNameWords);
    // On the heap and with no terminator, so that a read past its end shows.
    const std::vector<char> exact(name.begin(), name.end());
    const absl::StatusOr<Device> found = subject->runtime->FindDevice({exact.data(), exact.size()});
    const std::optional<Device> spelled = DeviceSpelled(name);
    Expect(found.ok() ? *found == spelled : !spelled, name);
    if (found.ok()) return true;
    const std::string_view message = found.status().message();
    Expect(absl::IsNotFound(found.status()) && absl::StrContains(message, "gpu:1"), message);
    Expect(std::ranges::all_of(message, absl::ascii_isprint), "the error is not printable");
    return false;
  };
}

}  // namespace gangway::fuzz
