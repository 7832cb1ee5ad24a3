// Saves some of a runtime's calls. See Runtime::StartCapture.
#ifndef GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_H_
#define GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_H_

#include <atomic>
#include <memory>
#include <mutex>

#include "bridge/src/handlers/handler.h"

namespace gangway::internal {

class Capture {
 public:
  absl::Status Start(const std::string& folder, const CaptureOptions& options);
  // A call that is still running is left out.
  absl::Status Finish();
  bool active() const { return active_.load(std::memory_order_acquire); }

  // A call that is saved goes to `checked`, which gives the legacy op's results if there is one.
  Handler::Pointer Saving(Handler::Pointer checked, Handler::Pointer next);

 private:
  class Recorder;
  class Session;
  class SavingHandler;

  std::atomic<bool> active_{false};
  std::mutex mutex_;
  std::shared_ptr<Session> session_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CHECKS_CAPTURE_H_
