#include "c_api.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"

namespace gangway::tf {

// The thread's idle status, always OK. These are plain values so that they stay usable from
// destructors that run after the thread's reaper.
struct CallStatus::Spare {
  TF_Status* status;
  bool reaped;
};

CallStatus::CallStatus() {
  static thread_local constinit Spare spare{};
  spare_ = &spare;
  status_ = std::exchange(spare.status, nullptr);
  if (status_ != nullptr) [[likely]] {
    return;
  }
  struct Reaper {
    ~Reaper() {
      TF_DeleteStatus(std::exchange(spare.status, nullptr));
      spare.reaped = true;
    }
  };
  if (!spare.reaped) {
    thread_local const Reaper reaper;
  }
  status_ = TF_NewStatus();
}

CallStatus::~CallStatus() {
  if (spare_->status == nullptr && !spare_->reaped && ok()) [[likely]] {
    spare_->status = status_;
  } else {
    TF_DeleteStatus(status_);
  }
}

std::string CallStatus::Message() const {
  std::string message = TF_Message(status_);
  // A missing kernel comes with a list of every kernel that does exist, a page long.
  for (const std::string_view listing : {"All kernels registered", ".  Registered:"}) {
    message.resize(std::min(message.size(), message.find(listing)));
  }
  std::ranges::replace_if(message, absl::ascii_isspace, ' ');
  absl::RemoveExtraAsciiWhitespace(&message);
  return message;
}

}  // namespace gangway::tf
