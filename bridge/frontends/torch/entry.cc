// The plugin's table, with its front end.
#include <c10/core/AutogradState.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>

#include "bridge/plugins/torch/dispatch.h"
#include "bridge/plugins/torch/error.h"
#include "bridge/plugins/torch/own_calls.h"
#include "device.h"
#include "interception.h"
#include "keys.h"

namespace gangway::pytorch {
namespace {

c10::DispatchKey ThreadKey() {
  static const c10::DispatchKey kThreadKey = RouteTo(&Intercept);
  return kThreadKey;
}

// The bits of gw_outer_scope::settings.
enum : uint8_t { kIncluded = 1, kLowExcluded = 2, kHighExcluded = 4, kBackwardOnOtherThreads = 8 };

gw_outer_scope Exchange(gw_outer_scope scope) {
  namespace impl = c10::impl;
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const gw_outer_scope outer = {
      std::exchange(thread_interception, scope.state),
      static_cast<uint64_t>((impl::tls_is_dispatch_key_included(ThreadKey()) ? kIncluded : 0) |
                            (impl::tls_is_dispatch_key_excluded(kLowKey) ? kLowExcluded : 0) |
                            (impl::tls_is_dispatch_key_excluded(kHighKey) ? kHighExcluded : 0) |
                            (autograd.get_multithreading_enabled() ? kBackwardOnOtherThreads : 0))};
  impl::tls_set_dispatch_key_included(ThreadKey(), (scope.settings & kIncluded) != 0);
  impl::tls_set_dispatch_key_excluded(kLowKey, (scope.settings & kLowExcluded) != 0);
  impl::tls_set_dispatch_key_excluded(kHighKey, (scope.settings & kHighExcluded) != 0);
  autograd.set_multithreading_enabled((scope.settings & kBackwardOnOtherThreads) != 0);
  return outer;
}

void ParallelFor(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                 void* context) {
  auto run_grains = [&](int64_t first, int64_t last) {
    body(first * grain, std::min(last * grain, count), context);
  };
  const auto call = [](int64_t first, int64_t last, void* function) {
    (*static_cast<decltype(run_grains)*>(function))(first, last);
  };
  torch_parallel_for(0, (count + grain - 1) / grain, 1, call, &run_grains);
}

// clang-format off
constexpr gw_front_end kFrontEnd = {
    .abi_version = GW_INTERCEPT_ABI_VERSION,
    .open = [](gw_interceptor* runtime, gw_front_end_state** state, const char** key,
               gw_error* error) {
      return Guarded(error, [&] {
        *key = toString(ThreadKey());
        *state = new Interception(*runtime);
      });
    },
    .close = [](gw_front_end_state* state) { delete state; },
    // A backward pass on a GPU would otherwise go to autograd's own threads, where no op is seen.
    .enter = [](gw_front_end_state* state) { return Exchange({state, kIncluded}); },
    .leave = [](gw_outer_scope outer) { Exchange(outer); },
    .loop = ParallelFor,
    .current_stream = FindCurrentStream,
    .allocate = AllocateOnGpu,
    .add_device = [](gw_front_end_state* state, gw_framework_device* device, gw_error* error) {
      return Guarded(error, [&] { AddDevice(*state, *device); });
    },
};
// clang-format on

}  // namespace
}  // namespace gangway::pytorch

const gw_plugin* gw_get_plugin() {
  static const gw_plugin kTable = [] {
    gw_plugin table = gangway::pytorch::Table();
    table.front_end = &gangway::pytorch::kFrontEnd;
    return table;
  }();
  return &kTable;
}
