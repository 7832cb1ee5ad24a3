// How a check of a plugin states what it expects. Checks run in a child process, and the first
// thing that is wrong ends it, so that a broken plugin does not get to spoil the later ones.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_EXPECT_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_EXPECT_H_

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "host_runtime/internal/base/text.h"

namespace gangway::testing {

// The first character of a message to the parent. The rest is the detail.
enum class Verdict : char {
  kPassed = 'P',
  kFailed = 'F',
  kNotApplicable = 'A',  // not run, and nothing is missing
  kNotRun = 'N',         // not run, for want of something that the user can give
  kInProgress = '.',
};
void Announce(Verdict verdict, std::string_view detail = "");

// Thrown by a check that cannot run.
struct Skip {
  Verdict verdict;
  std::string reason;
};

// Says what the check is working on, for as long as it lives. Only for the check's own thread.
class Subtask {
 public:
  template <typename... Parts>
  explicit Subtask(const Parts&... parts) {
    Begin(internal::Cat(parts...));
  }
  Subtask(const Subtask&) = delete;
  Subtask& operator=(const Subtask&) = delete;
  ~Subtask();

 private:
  void Begin(std::string_view what);

  size_t outer_size_ = 0;
};

// Sets the source of the lines that each failure adds to its own: the stream checker's reports.
void SetWitness(std::function<std::string()> witness);

// The rest are for any thread.

[[noreturn]] void Fail(std::string_view problem);

template <typename... Parts>
void Expect(bool holds, const Parts&... problem) {
  if (!holds) Fail(internal::Cat(problem...));
}

void Ok(const absl::Status& status);
template <typename T>
T Ok(absl::StatusOr<T> result) {
  Ok(result.status());
  return *std::move(result);
}

// Expects `what` to have failed, with a message that has each of `mentions`.
void ExpectError(const absl::Status& status, std::string_view what,
                 std::initializer_list<std::string_view> mentions = {});

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_EXPECT_H_
