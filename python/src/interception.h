// What gangway._native, which does not link PyTorch, hands to gangway.torch.dispatch().
#ifndef GANGWAY_PYTHON_SRC_INTERCEPTION_H_
#define GANGWAY_PYTHON_SRC_INTERCEPTION_H_

#include <map>
#include <mutex>
#include <utility>

#include "gangway/runtime.h"

namespace gangway::python {

// There is one for each runtime, and its holder keeps that alive.
class Interception {
 public:
  static constexpr const char* kCapsuleName = "gangway.Interception";

  // `gpu` is the runtime's, or why it has none.
  Interception(Runtime& runtime, absl::StatusOr<Ref<Gpu>> gpu)
      : runtime_(runtime), gpu_(std::move(gpu)) {}

  Runtime& runtime() const { return runtime_; }

  // The same one for the same CUstream, so that ops on it need no events between them.
  absl::StatusOr<Ref<Stream>> StreamFor(Device device, void* native) {
    GW_RETURN_IF_ERROR(gpu_.status());
    const std::lock_guard lock(mutex_);
    Ref<Stream>& stream = streams_[{device, native}];
    if (!stream) {
      GW_ASSIGN_OR_RETURN(stream, (*gpu_)->AdoptStream(device, native));
    }
    return stream;
  }

 private:
  Runtime& runtime_;
  const absl::StatusOr<Ref<Gpu>> gpu_;
  std::mutex mutex_;
  std::map<std::pair<Device, void*>, Ref<Stream>> streams_;
};

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_INTERCEPTION_H_
