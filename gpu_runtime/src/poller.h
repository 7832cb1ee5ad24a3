// Runs callbacks when events complete, on threads that start with the first of them.
//
// It polls, because cuLaunchHostFunc will not do: its callback may not call CUDA, and never runs
// after a context error. In a forked child it does nothing, and keeps every callback for ever.
#ifndef GANGWAY_GPU_RUNTIME_SRC_POLLER_H_
#define GANGWAY_GPU_RUNTIME_SRC_POLLER_H_

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "gangway/stream.h"
#include "host_runtime/internal/base/fork.h"

namespace gangway::internal {

class Poller {
 public:
  using Callback = absl::AnyInvocable<void(absl::Status) &&>;

  Poller();
  // Callbacks keep the poller's owner alive, so none is left. May run inside a callback.
  ~Poller();

  void WhenDone(Events events, Callback callback);

  // Blocks until the callbacks added so far, and any that they add, have run and been destroyed.
  // Inside a callback it returns at once.
  void Flush();
  // The same for only the callbacks that wait for no event.
  void FlushReady();

  // The one poller, of all open drivers, that releases memory which no stream has used.
  static std::shared_ptr<Poller> ForUnusedMemory();

 private:
  class Loop;

  static void ReleaseUnused(Callback release);

  const std::shared_ptr<Loop> loop_;
  const ForkStamp made_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_GPU_RUNTIME_SRC_POLLER_H_
