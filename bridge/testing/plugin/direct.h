// Calls to the plugin's table on the host, which check the rules that hold for every call.
#ifndef GANGWAY_BRIDGE_TESTING_PLUGIN_DIRECT_H_
#define GANGWAY_BRIDGE_TESTING_PLUGIN_DIRECT_H_

#include <memory>
#include <string_view>
#include <vector>

#include "tensors.h"

namespace gangway::testing {

// One reference to a legacy handle.
using Handle = std::shared_ptr<gw_handle>;

// Describes `tensor`, which it does not keep alive.
gw_memory MemoryOf(const DenseTensor& tensor, Drops& drops);
gw_value Argument(const Handle& handle);
// Every argument is positional.
gw_call CallOf(const gw_op* op, absl::Span<const gw_value> args);

// An instance of the legacy runtime, which must outlive its handles and views.
class Direct {
 public:
  struct FoundOp {
    const gw_op* op = nullptr;
    uint32_t flags = 0;
  };

  explicit Direct(const Subject& subject) : instance(Ok(Instance::Create(subject.library))) {}

  // Calls a function of the table that can fail, and expects a failure to say why.
  template <typename Function, typename... Args>
  absl::Status Call(std::string_view name, Function gw_plugin::* function, Args... args) const {
    AbiError error;
    return StatusOf(name, (instance->table.*function)(instance->legacy, args..., &error), error);
  }

  Handle Own(gw_handle* handle) const;
  Handle Retain(const Handle& handle) const;
  Handle Wrap(const gw_memory& memory) const;
  gw_tensor_info Inspect(const Handle& handle, absl::Span<int64_t> shape = {}) const;
  // The view's owner is dropped with the result.
  DenseHostTensor View(const Handle& handle) const;
  FoundOp Find(const char* name) const;
  // For an op that has one result, a tensor. If the plugin calls `release_args`, that empties
  // `releasable`.
  absl::StatusOr<Handle> Execute(const char* name, absl::Span<const gw_value> args,
                                 const gw_thread_state* state = nullptr,
                                 Handle* releasable = nullptr) const;

  const std::unique_ptr<Instance> instance;

 private:
  static absl::Status StatusOf(std::string_view name, gw_code code, const AbiError& error);
};

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_PLUGIN_DIRECT_H_
