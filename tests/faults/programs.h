// Small programs that between them use all of the bridge. None asserts anything: each gives an
// error, or values that the sweep compares with the right ones.
#ifndef GANGWAY_TESTS_FAULTS_PROGRAMS_H_
#define GANGWAY_TESTS_FAULTS_PROGRAMS_H_

#include <string_view>
#include <vector>

#include "gangway/runtime.h"
#include "tests/faults/faults.h"
#include "tests/support/checks.h"

namespace gangway::test {

// One plugin's ops that have no native kernel. A name is empty if the plugin has no such op.
struct Dialect {
  std::string_view plugin;
  std::string_view add;
  std::string_view add_in_place;
  std::string_view transpose;  // a view
  std::string_view split;      // (x, 2) gives a list of the halves of four elements
  std::string_view sum;        // with no GPU kernel
  std::string_view strings;    // returns the strings that it is given
  std::string_view lazy_negation;
  std::string_view to_sparse;
};

// Where a program runs.
struct Stage {
  Runtime& runtime;
  Faults& faults;
  const Dialect& ops;
  Device device;
  Ref<Stream> other_stream;  // on a GPU
};

struct Program {
  std::string_view name;
  absl::StatusOr<Floats> (*run)(const Stage& stage);
  Floats expected;
  std::string_view Dialect::* needs = &Dialect::add;
};

const std::vector<Program>& Programs();

// Registers the conversions and the kernel that the programs use.
void AddCallbacks(Runtime& runtime, Faults& faults);

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_FAULTS_PROGRAMS_H_
