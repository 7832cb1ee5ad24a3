// Gets a thread's ATen ops to the bridge, at a dispatch key that is below autograd, autocast and
// view tracking. So those work as they always do, and the bridge sees an op as a backend would.
#ifndef GANGWAY_PYTHON_SRC_TORCH_KEYS_H_
#define GANGWAY_PYTHON_SRC_TORCH_KEYS_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>

namespace gangway::python {

// The plugin switches it off around its own calls, so nothing crosses twice.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;

constexpr c10::DispatchKeySet Below(c10::DispatchKey key) {
  return {c10::DispatchKeySet::FULL_AFTER, key};
}

// Runs an op, and all that it calls, without `key`.
void RunBelow(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              c10::Stack* stack);

using KernelAtKey = void(c10::DispatchKey key, const c10::OperatorHandle& op,
                         c10::DispatchKeySet keys, c10::Stack* stack);

// Gives `kernel` the ops of each thread that includes the returned key. Where that can be done only
// for ATen's, the rest go to `for_others`. Call it once.
c10::DispatchKey RouteTo(c10::KernelFunction::BoxedKernelFunction_withDispatchKeys* kernel,
                         KernelAtKey* for_others);

// Sees what PyTorch throws at the plugin on this thread. A status keeps only an exception's text,
// and programs catch it by class.
class ExceptionWatch {
 public:
  ExceptionWatch();
  ExceptionWatch(const ExceptionWatch&) = delete;
  ExceptionWatch& operator=(const ExceptionWatch&) = delete;
  ~ExceptionWatch();

  void RethrowIfAny() const;

 private:
  c10::impl::IncludeDispatchKeyGuard watching_;
};

}  // namespace gangway::python

#endif  // GANGWAY_PYTHON_SRC_TORCH_KEYS_H_
