#include "gangway/async.h"

#include <list>

#include "blocking.h"

namespace gangway::internal {
namespace {

// Non-null while this thread is inside RunFlat. A list, because an empty one allocates nothing.
thread_local std::list<Continuation>* postponed = nullptr;

// Destroys the continuation too, since what it holds may be a promise that sets off more.
void RunAndDrop(Continuation continuation) noexcept { std::move(continuation)(); }

void RunPostponed() {
  while (postponed != nullptr && !postponed->empty()) {
    Continuation next = std::move(postponed->front());
    postponed->pop_front();
    RunAndDrop(std::move(next));
  }
}

}  // namespace

void RunFlat(Continuation continuation) {
  if (postponed != nullptr) return postponed->push_back(std::move(continuation));
  std::list<Continuation> queue;
  postponed = &queue;
  RunAndDrop(std::move(continuation));
  RunPostponed();
  postponed = nullptr;
}

void AsyncStateBase::WhenReady(Continuation continuation) {
  if (!ready()) {
    const std::lock_guard lock(mutex_);
    if (!ready()) return waiting_.push_back(std::move(continuation));
  }
  std::move(continuation)();
}

void AsyncStateBase::Publish() {
  decltype(waiting_) waiting;
  {
    const std::lock_guard lock(mutex_);
    ready_.store(true, std::memory_order_release);
    waiting.swap(waiting_);
  }
  ready_.notify_all();
  if (waiting.empty()) return;
  if (waiting.size() == 1) return RunFlat(std::move(waiting[0]));
  // All are queued before any runs, so that one may wait for what another sets.
  RunFlat([waiting = std::move(waiting)]() mutable {
    for (Continuation& continuation : waiting) RunFlat(std::move(continuation));
  });
}

void AsyncStateBase::Wait() {
  if (ready()) return;
  RunPostponed();  // a continuation that waits may be waiting for one queued behind it
  if (ready()) return;
  const BlockingScope blocking;
  ready_.wait(false, std::memory_order_acquire);
}

}  // namespace gangway::internal
