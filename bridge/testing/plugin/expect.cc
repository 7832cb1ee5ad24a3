#include "expect.h"

#include <cstdlib>
#include <mutex>

#include "child.h"

namespace gangway::testing {
namespace {

std::string subtasks;
std::function<std::string()> failure_witness;

}  // namespace

void Announce(Verdict verdict, std::string_view detail) {
  SendToParent(std::string(1, static_cast<char>(verdict)).append(detail));
}

// The parent keeps the text, since a crash would lose it here.
void Subtask::Begin(std::string_view what) {
  outer_size_ = subtasks.size();
  subtasks += internal::Cat(subtasks.empty() ? "" : ", ", what);
  Announce(Verdict::kInProgress, subtasks);
}

Subtask::~Subtask() {
  subtasks.resize(outer_size_);
  Announce(Verdict::kInProgress, subtasks);
}

void SetWitness(std::function<std::string()> witness) { failure_witness = std::move(witness); }

void Fail(std::string_view problem) {
  static std::mutex first;
  const std::lock_guard lock(first);
  Announce(Verdict::kFailed, internal::Cat(problem, failure_witness ? failure_witness() : ""));
  std::_Exit(0);
}

void Ok(const absl::Status& status) { Expect(status.ok(), internal::MessageOf(status)); }

void ExpectError(const absl::Status& status, std::string_view what,
                 std::initializer_list<std::string_view> mentions) {
  Expect(!status.ok(), what, " succeeded, and should have failed");
  for (const std::string_view mention : mentions) {
    Expect(internal::Contains(internal::MessageOf(status), mention), "the error from ", what,
           " should mention \"", mention, "\", and is: ", status.message());
  }
}

}  // namespace gangway::testing
