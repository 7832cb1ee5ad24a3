#include "host_runtime/internal/async/failure.h"

#include <map>

#include "gangway/async.h"
#include "host_runtime/internal/async/ordering.h"
#include "host_runtime/internal/base/fork.h"

namespace gangway::internal {
namespace {

// Copies of a status share its message, so the message's address tells whose error it is.
using Failures = ProcessWide<std::map<const char*, Failure*>>;

Ref<Failure> FailureOf(const absl::Status& error) {
  const Failures::Locked failures;
  const auto found = failures->find(error.message().data());
  return found != failures->end() ? ShareIfAlive(found->second) : nullptr;
}

}  // namespace

void NoteHeard(const absl::Status& error) {
  if (const Ref<Failure> failure = FailureOf(error)) failure->MarkHeard();
}

Failure::Failure(const absl::Status& error, Sequencer& sequencer, uint64_t number)
    : error_(error.code(), error.message().empty() ? "it failed" : error.message()),
      sequencer_(Ref<Sequencer>::Share(&sequencer)),
      number_(number),
      cause_(FailureOf(error)) {
  if (cause_ && cause_->cause_) cause_ = Ref<Failure>(cause_->cause_);
  Failures::Locked()->emplace(error_.message().data(), this);
}

Failure::~Failure() { Failures::Locked()->erase(error_.message().data()); }

void Failure::MarkHeard() {
  if (cause_) cause_->MarkHeard();
  Sequencer::Lock lock(*sequencer_);
  if (!heard()) heard_at_.store(lock.NextNumber(), std::memory_order_release);
}

}  // namespace gangway::internal
