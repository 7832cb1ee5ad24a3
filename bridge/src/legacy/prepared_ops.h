// Keeps what a plugin has prepared for each kind of call of one op. See gw_plugin::prepare.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_PREPARED_OPS_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_PREPARED_OPS_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "abi_call.h"

namespace gangway::internal {

struct PreparedOp {
  // Equal for two calls only if they are alike.
  using Key = llvm::SmallVector<uint64_t, 16>;
  struct Placement {
    absl::Status status;
    AbiCall::Flags flags;
  };

  PreparedOp(Ref<Plugin> plugin, Key key) : plugin(std::move(plugin)), key(std::move(key)) {}
  PreparedOp(const PreparedOp&) = delete;
  PreparedOp& operator=(const PreparedOp&) = delete;
  ~PreparedOp();

  const Ref<Plugin> plugin;
  const Key key;  // empty if the call is too large to be worth keeping
  gw_prepared* prepared = nullptr;
  std::optional<Placement> placement;
};

// A thread takes one out to use it, so none is ever shared.
class PreparedOps {
 public:
  // The last `num_fixed` arguments of every call are the same, and need no comparing.
  explicit PreparedOps(size_t num_fixed = 0) : num_fixed_(num_fixed) {}
  PreparedOps(const PreparedOps&) = delete;
  PreparedOps& operator=(const PreparedOps&) = delete;
  ~PreparedOps() { delete newest_.load(); }

  // A blank one, if none is kept for such a call.
  std::unique_ptr<PreparedOp> Take(const Ref<Plugin>& plugin, const gw_call& call);
  void Return(std::unique_ptr<PreparedOp> op);

 private:
  std::unique_ptr<PreparedOp> TakeOlder(const Ref<Plugin>& plugin, PreparedOp::Key& key);
  void Shelve(std::unique_ptr<PreparedOp> op);

  const size_t num_fixed_;
  std::atomic<PreparedOp*> newest_{nullptr};  // owned, and reached without the lock
  std::mutex mutex_;
  std::vector<std::unique_ptr<PreparedOp>> older_;  // the oldest first
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_PREPARED_OPS_H_
