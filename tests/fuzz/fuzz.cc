#include "tests/fuzz/fuzz.h"

#include <cstdlib>
#include <iostream>

#include "gangway/simulator.h"

namespace gangway::fuzz {

void Expect(bool holds, std::string_view what, std::source_location where) {
  if (holds) return;
  std::cerr << where.file_name() << ":" << where.line() << ": " << what << '\n';
  std::abort();
}

Subject::Subject()
    : gpu(Must(Gpu::Open({.driver = "simulated"}))), runtime(Must(Runtime::Create({.gpu = gpu}))) {
  gw_sim_set_delays(0, 0);
  const absl::Status loaded = runtime->LoadPlugin("reference");
  Expect(loaded.ok(), loaded.message());
}

int64_t Integer(Input& input) {
  const auto choice = input.ConsumeIntegral<uint8_t>();
  if (choice < 208) return choice % 8;
  if (choice < 232) return -1 - choice % 8;
  if (choice >= 248) return input.ConsumeIntegral<int64_t>();
  const uint64_t near_power = (uint64_t{1} << input.ConsumeIntegralInRange(0, 63)) - choice % 2;
  return static_cast<int64_t>(choice % 4 < 2 ? near_power : -near_power);
}

std::string Word(Input& input, absl::Span<const std::string_view> words) {
  const auto choice = input.ConsumeIntegralInRange<size_t>(0, words.size() + words.size() / 8);
  return choice < words.size() ? std::string(words[choice]) : input.ConsumeRandomLengthString(64);
}

}  // namespace gangway::fuzz
