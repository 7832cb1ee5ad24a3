// What a TorchDispatch keeps for its runtime.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "bridge/plugins/torch/guards.h"
#include "gangway/runtime.h"

namespace gangway::pytorch {

class Interception {
 public:
  // What is worked out once for each op.
  struct Op {
    std::optional<BoundOp> bound;  // nothing if it is only a way to call others
    bool is_aten;
    bool detaches;
    Guard guard;
  };

  Interception(Runtime& runtime, std::function<std::string(std::string_view)> reword)
      : runtime_(runtime), reword_(std::move(reword)) {}

  Runtime& runtime() const { return runtime_; }

  const Op& Find(const c10::OperatorHandle& op);
  // The same one for the same CUstream, so that ops on it need no events between them.
  Ref<Stream> StreamFor(Device device, void* native);

  // Throws an error as the c10::Error of its kind.
  void ThrowIfError(const absl::Status& status) const {
    if (!status.ok()) Throw(status);
  }
  template <typename T>
  T OrThrow(absl::StatusOr<T> value) const {
    ThrowIfError(value.status());
    return *std::move(value);
  }

 private:
  static uint64_t NextId();
  const Op& FindShared(const c10::OperatorHandle& op);
  [[noreturn]] void Throw(const absl::Status& error) const;

  Runtime& runtime_;
  const std::function<std::string(std::string_view)> reword_;
  const uint64_t id_ = NextId();
  std::mutex mutex_;
  std::unordered_map<c10::OperatorHandle, Op> ops_;
  std::map<std::pair<Device, void*>, Ref<Stream>> streams_;
};

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_INTERCEPTION_H_
