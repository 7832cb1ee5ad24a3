// Sends a libtorch program's ops through a runtime: to a native kernel if there is one, and else on
// to PyTorch's own. Python's gangway.torch.dispatch() is this.
#ifndef GANGWAY_TORCH_DISPATCH_H_
#define GANGWAY_TORCH_DISPATCH_H_

#include <memory>
#include <string_view>

#include "gangway/interceptor.h"

namespace gangway {

namespace pytorch {
class Interception;
}

class TorchDispatch {
 public:
  // The runtime must have loaded the plugin "torch", and must outlive every Scope. Gangway's errors
  // are thrown as c10::Error. Throws if another extension has the dispatch keys that this needs.
  explicit TorchDispatch(Runtime& runtime) : TorchDispatch(NewInterceptor(runtime, "torch")) {}
  // Takes `interceptor`.
  explicit TorchDispatch(gw_interceptor* interceptor);

  // While one exists, this thread's ops go through the runtime. With null they go through none.
  // They nest. Each op has run, or on a GPU has been queued, when it returns.
  class Scope {
   public:
    explicit Scope(const TorchDispatch* dispatch);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const std::shared_ptr<pytorch::Interception> own_;
    pytorch::Interception* const outer_;
  };

  // The name of the dispatch key that a Scope switches on.
  static std::string_view KeyName();

 private:
  std::shared_ptr<pytorch::Interception> interception_;
};

}  // namespace gangway

#endif  // GANGWAY_TORCH_DISPATCH_H_
