// Runs a plugin's code in a process of its own, so that a crash or a hang becomes a finding.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_CHILD_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_CHILD_H_

#include <chrono>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace gangway::testing {

inline constexpr std::chrono::seconds kDefaultPatience{120};

// Forks, runs `body` in the child, and gives `receive` each message that it sends. Fails unless the
// child exits with status 0, and kills one that is silent for longer than `patience`. The child's
// stdout goes to stderr. The caller must not have started a thread.
absl::Status RunInChild(absl::FunctionRef<void()> body,
                        absl::FunctionRef<void(std::string_view)> receive,
                        std::chrono::seconds patience = kDefaultPatience);

// For any thread of the child.
void SendToParent(std::string_view message);

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_CHILD_H_
