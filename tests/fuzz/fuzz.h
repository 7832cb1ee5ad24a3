// The fuzz targets, and what they share. Each aborts if Gangway breaks a promise.
#ifndef GANGWAY_TESTS_FUZZ_FUZZ_H_
#define GANGWAY_TESTS_FUZZ_FUZZ_H_

#include <FuzzedDataProvider.h>

#include <functional>
#include <memory>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>

#include "gangway/runtime.h"

namespace gangway::fuzz {

using Input = FuzzedDataProvider;
// Tries one input. Returns whether Gangway accepted it.
using Target = std::function<bool(Input&)>;

Target DLPackTarget();
Target DeviceNamesTarget();
Target AttributesTarget();

// Aborts unless `holds`, which is how a fuzzer is told of a finding.
void Expect(bool holds, std::string_view what,
            std::source_location where = std::source_location::current());

template <typename T>
T Must(absl::StatusOr<T> result, std::source_location where = std::source_location::current()) {
  Expect(result.ok(), result.status().message(), where);
  return *std::move(result);
}

// A runtime on the simulator, with the reference plugin.
struct Subject {
  Subject();

  Ref<Gpu> gpu;
  std::unique_ptr<Runtime> runtime;
};

// Mostly small, often at the edge of an integer type, and sometimes anything.
int64_t Integer(Input& input);
// One of `words`, or any bytes.
std::string Word(Input& input, absl::Span<const std::string_view> words);

}  // namespace gangway::fuzz

#endif  // GANGWAY_TESTS_FUZZ_FUZZ_H_
