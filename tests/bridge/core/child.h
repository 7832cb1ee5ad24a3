// Runs a part of a test in a forked child.
#ifndef GANGWAY_TESTS_BRIDGE_CORE_CHILD_H_
#define GANGWAY_TESTS_BRIDGE_CORE_CHILD_H_

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>

#include "absl/strings/match.h"
#include "tests/support/checks.h"

namespace gangway::test {

// A child's assertion. Catch2's would report to a copy of the test run.
inline void Require(bool holds, Where where = Where::current()) {
  if (holds) return;
  std::fprintf(stderr, "in the child, %s:%u does not hold\n", where.file_name(), where.line());
  _exit(1);
}

inline void RequireForked(const absl::Status& status, Where where = Where::current()) {
  Require(absl::IsFailedPrecondition(status) && absl::StrContains(status.message(), "forked"),
          where);
}

// Fails the test if the child fails, crashes or hangs.
inline void InChild(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(60);
    body();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}

}  // namespace gangway::test

#endif  // GANGWAY_TESTS_BRIDGE_CORE_CHILD_H_
