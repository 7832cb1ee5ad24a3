// Sends a libtorch program's ops through a runtime: to a native kernel if there is one, and else on
// to PyTorch's own. Python's gangway.torch.dispatch() and register_device() are these.
#ifndef GANGWAY_TORCH_DISPATCH_H_
#define GANGWAY_TORCH_DISPATCH_H_

#include <memory>
#include <string>
#include <string_view>

#include "gangway/intercept_abi.h"
#include "gangway/runtime.h"

namespace gangway {

namespace internal {
class Interceptor;
}

// Copies are the same one.
class TorchDispatch {
 public:
  // The runtime must have loaded the plugin "torch", and must outlive every Scope. Fails if another
  // extension has the dispatch keys that this needs. Gangway's errors in an op are thrown as
  // c10::Error, with their text as `reword` gives it, unless that is null.
  static absl::StatusOr<TorchDispatch> Create(Runtime& runtime,
                                              std::string (*reword)(std::string_view) = nullptr);

  // While one exists, this thread's ops go through the runtime. They nest. Each op has run, or on a
  // GPU has been queued, when it returns.
  class Scope {
   public:
    explicit Scope(const TorchDispatch& dispatch);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const std::shared_ptr<internal::Interceptor> interceptor_;
    const gw_outer_scope outer_;
  };

  // The name of the dispatch key that a Scope switches on.
  std::string_view key() const;

 private:
  explicit TorchDispatch(std::shared_ptr<internal::Interceptor> interceptor)
      : interceptor_(std::move(interceptor)) {}

  std::shared_ptr<internal::Interceptor> interceptor_;
};

// Makes one of the runtime's added kinds PyTorch's own device `name`, of the type PrivateUse1.
// `kind` may be left out if it is `name`, or if the runtime has only one. The runtime must have
// loaded the plugin "torch". Once it has ended, every op on the device throws.
//
// PyTorch has room for one such device, for the life of the process. So this fails a second time,
// and if another extension has that room. `reword` is as above.
absl::Status RegisterTorchDevice(Runtime& runtime, std::string_view name,
                                 std::string_view kind = {},
                                 std::string (*reword)(std::string_view) = nullptr);

}  // namespace gangway

#endif  // GANGWAY_TORCH_DISPATCH_H_
