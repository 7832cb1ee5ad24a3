// The failures of a runtime's writes and stateful ops that nobody has been told of.
#ifndef GANGWAY_BRIDGE_SRC_SCHEDULE_UNHEARD_H_
#define GANGWAY_BRIDGE_SRC_SCHEDULE_UNHEARD_H_

#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "host_runtime/internal/async/failure.h"

namespace gangway::internal {

class UnheardFailures {
 public:
  // See RuntimeOptions::on_error.
  explicit UnheardFailures(std::function<void(const absl::Status&)> handler)
      : handler_(std::move(handler)) {}

  // `op` names the op and the place that issued it.
  void Add(Ref<Failure> failure, std::string op);
  // The first one's error, and how many others there are. That counts as hearing them all.
  absl::Status Take();
  // Gives each to the handler.
  void Report();

 private:
  struct Entry {
    absl::Status Describe() const;

    Ref<Failure> failure;
    std::string op;
  };

  std::deque<Entry> TakeAll();
  void Report(const Entry& entry) const;

  const std::function<void(const absl::Status&)> handler_;
  std::mutex mutex_;
  std::deque<Entry> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SCHEDULE_UNHEARD_H_
