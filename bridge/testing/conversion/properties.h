// The properties that CheckConversion tries on a sample once its values have come out right.
#ifndef GANGWAY_BRIDGE_TESTING_CONVERSION_PROPERTIES_H_
#define GANGWAY_BRIDGE_TESTING_CONVERSION_PROPERTIES_H_

#include "rig.h"

namespace gangway::testing {

// A sample that the conversion took, and what it is good for.
struct Trial {
  Sample sample;
  Device to;
  // Other elements would have been noticed: it has some, and the tolerance does not cover them.
  bool telling = false;
  // The function read the sample's own memory, and not a copy that was made on the way.
  bool intact = false;
};

// Each gives an error if the property does not hold, and false if it would not have shown that.
absl::StatusOr<bool> CheckSharing(const ConversionRig& rig, const Trial& trial);
absl::StatusOr<bool> CheckLifetimes(const ConversionRig& rig, const Trial& trial);
absl::StatusOr<bool> CheckFailures(const ConversionRig& rig, const Trial& trial);
absl::StatusOr<bool> CheckThreads(const ConversionRig& rig, const Trial& trial);

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_CONVERSION_PROPERTIES_H_
