// Tests a registered conversion on many tensors. It needs no test framework: see
// docs/conversions.md.
#ifndef GANGWAY_CONVERSION_CHECK_H_
#define GANGWAY_CONVERSION_CHECK_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/runtime.h"

namespace gangway {

struct ConversionCheckOptions {
  // Makes a source with the values of a sample. It may copy the sample, but layouts and lifetimes
  // count only sources that use its memory. An error skips the sample. By default the registry's
  // own routes do this.
  std::function<absl::StatusOr<AnyTensor>(const DenseHostTensor&)> make_source;
  // Gives a result's values. By default the registry's own routes do this.
  std::function<absl::StatusOr<DenseHostTensor>(const AnyTensor&)> read_result;

  // By default, every dense dtype that both types hold.
  std::vector<DType> dtypes;
  // By default ten, of rank 0 to 6, with empty ones among them.
  std::vector<std::vector<int64_t>> shapes;
  // How far a floating-point element may be off, for a lossy type. Samples lie between -2 and 2.
  double tolerance = 0;
  // For the samples on the host, if they should be pinned or managed.
  Ref<Allocator> allocator;
};

struct ConversionCheck {
  enum class Outcome : uint8_t { kPassed, kFailed, kNotRun };
  struct Property {
    std::string name;  // values, layouts, sharing, lifetimes, failures or threads
    Outcome outcome;
    std::string detail;  // what was tried, what was wrong, or why nothing could be
  };

  // Whether any property failed. One that could not run has not, and has not passed either.
  bool failed() const;
  // One line for each property.
  std::string ToString() const;

  std::vector<Property> properties;
};

// Calls the conversion that is registered as `name`, with whatever the planner might give it. The
// function may refuse a dtype or a shape with kInvalidArgument or kUnimplemented, but not a layout.
// Returns an error if there is no such conversion, or no way to make a source or to read a result.
// The calls count in the runtime's report, and a function that crashes still does.
absl::StatusOr<ConversionCheck> CheckConversion(Runtime& runtime, std::string_view name,
                                                const ConversionCheckOptions& options = {});

}  // namespace gangway

#endif  // GANGWAY_CONVERSION_CHECK_H_
