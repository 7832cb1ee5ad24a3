// PyTorch's per-thread settings: grad mode, inference mode, autocast and the number of threads. The
// default dtype is one setting for the whole process, so it is captured too, but can only be
// checked.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_THREAD_STATE_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_THREAD_STATE_H_

#include <c10/core/InferenceMode.h>

#include <optional>

#include "gangway/plugin_abi.h"

namespace gangway::pytorch {

// Never null. The settings are in the pointer's own bits, so there is nothing to release.
gw_thread_state* CaptureThreadState() noexcept;

// Applies captured settings to this thread for a scope. Does nothing for null, and throws if the
// default dtype has changed.
class ThreadStateScope {
 public:
  explicit ThreadStateScope(const gw_thread_state* state) {
    if (state != nullptr) Enter(state);
  }
  ThreadStateScope(const ThreadStateScope&) = delete;
  ThreadStateScope& operator=(const ThreadStateScope&) = delete;
  ~ThreadStateScope() {
    if (previous_ != nullptr) Leave();
  }

 private:
  void Enter(const gw_thread_state* state);
  void Leave();

  const gw_thread_state* previous_ = nullptr;
  bool cached_casts_ = false;
  int mkl_threads_ = 0;
  std::optional<c10::InferenceMode> inference_mode_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_THREAD_STATE_H_
