// Runs each program again and again, and fails each call that it makes in turn.
#ifndef GANGWAY_TESTS_FAULTS_SWEEP_H_
#define GANGWAY_TESTS_FAULTS_SWEEP_H_

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tests/faults/programs.h"
#include "tests/gpu_runtime/variant_plugin.h"

namespace gangway::test {

struct Sweep {
  // Checks that every run gives the injected error or the right values, that the program then works
  // in the same runtime, and that all that Gangway was given comes back once. Returns the sites
  // that were failed.
  std::set<std::string> Run() const;

  Dialect ops;
  Variant variant = Variant::kUnchanged;  // if the plugin is "variant"
  Device device;
  std::vector<std::string_view> sites;  // prefixes of their names
  std::vector<Failure> failures;
};

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_FAULTS_SWEEP_H_
