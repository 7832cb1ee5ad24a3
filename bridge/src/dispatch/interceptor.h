// The library's side of gangway/intercept_abi.h.
#ifndef GANGWAY_BRIDGE_SRC_DISPATCH_INTERCEPTOR_H_
#define GANGWAY_BRIDGE_SRC_DISPATCH_INTERCEPTOR_H_

#include <map>
#include <memory>
#include <mutex>

#include "bridge/src/handlers/handler.h"
#include "gangway/intercept_abi.h"

namespace gangway::internal {

struct Core;

class Interceptor final : private gw_interceptor {
 public:
  struct Options {
    std::string (*reword)(std::string_view) = nullptr;  // is given the text of each error
    bool may_fall_back = false;                         // whatever the policy lists
  };

  // The core must outlive every call that is sent to it, but need not outlive this.
  static absl::StatusOr<std::shared_ptr<Interceptor>> Create(Core& core, Plugin& plugin,
                                                             Options options);
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  ~Interceptor();

  // See gw_front_end.
  gw_outer_scope Enter() const { return front_end_.enter(state_); }
  void Leave(gw_outer_scope outer) const { front_end_.leave(outer); }
  std::string_view key() const { return key_; }
  gw_code AddDevice(gw_framework_device& device, gw_error* error) const {
    return front_end_.add_device(state_, &device, error);
  }
  // Gives a status to the front end.
  gw_code Report(const absl::Status& status, gw_error* error) const;

 private:
  class Intercepted;

  Interceptor(Core& core, Plugin& plugin, Options options);

  static Interceptor& Of(gw_interceptor* self) { return *static_cast<Interceptor*>(self); }
  template <typename Body>
  gw_code Answer(gw_error* error, Body body) const;
  // For a call, or a tensor, on `device`.
  absl::StatusOr<CallOptions> OptionsOn(Device device, int64_t* stream_number = nullptr);

  Core& core_;
  Plugin& plugin_;
  const gw_front_end& front_end_;
  const Options options_;
  gw_front_end_state* state_ = nullptr;
  const char* key_ = "";
  const CallOptions on_host_ = {.intercepted = true};
  std::mutex mutex_;
  // The same one for the same CUstream, so that ops on it need no events between them.
  std::map<std::pair<Device, void*>, Ref<Stream>> streams_;
};

// See RegisterTorchDevice. `first` is the first device of the kind.
absl::Status MakeFrameworkDevice(Core& core, const LoadedPlugin& loaded, Device first,
                                 std::string_view name, Interceptor::Options options);

// Runs a composite op in its plugin, and has the ops that it calls come back through `interceptor`.
// Passes on what the plugin cannot run on the call's device.
Handler::Pointer InParts(const std::shared_ptr<Interceptor>& interceptor,
                         const Handler::Pointer& next);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_DISPATCH_INTERCEPTOR_H_
