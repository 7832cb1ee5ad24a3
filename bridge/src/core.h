// Everything that a Runtime is made of. Its jobs refer to it, and end before it does.
#ifndef GANGWAY_BRIDGE_SRC_CORE_H_
#define GANGWAY_BRIDGE_SRC_CORE_H_

#include <atomic>
#include <memory>
#include <source_location>
#include <string>

#include "host_runtime/src/fork.h"
#include "job.h"
#include "op_table.h"
#include "registry/src/router.h"
#include "user_memory.h"

namespace gangway::internal {

absl::Status InheritedRuntime();

struct Core {
  // Ledger rows for what happens outside any registered conversion.
  struct Rows {
    explicit Rows(Ledger& ledger);

    ConversionCounters& wait;
    ConversionCounters& private_copy;
    ConversionCounters& write_back;
    ConversionCounters& copy_on_write;
    ConversionCounters& front_end_copy;
    ConversionCounters& assign_adopt;
    ConversionCounters& assign_reuse;
    ConversionCounters& assign_allocate;
  };
  struct WarningSink : gw_error {
    explicit WarningSink(std::function<void(std::string_view)> handler);

    const std::function<void(std::string_view)> handler;
  };

  Core(RuntimeOptions options, std::shared_ptr<Devices> devices, Ref<Allocator> host_allocator,
       std::shared_ptr<Tracer> tracer);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core();

  // One relaxed load. False while tracing and in a forked child, which only the general paths know
  // of. Test it before anything that takes a lock.
  bool AllowsShortcuts() const { return allows_shortcuts.get(); }
  // Fails in a forked child. Every entry to a general path starts with it.
  absl::Status CheckProcess() const {
    return in_own_process.get() ? absl::OkStatus() : InheritedRuntime();
  }

  Router& router() const { return registry.router(); }
  GpuBackend* gpu() const { return host.devices->gpu(); }
  ConversionContext Context(const CallOptions& options, Device device,
                            OpCounters* op = nullptr) const {
    return {router().environment(), options, device, rows.wait, op};
  }
  bool AllowsCopies(const CallOptions& options) const {
    return options.copy ? *options.copy != CopyPolicy::kNever : policy.allow_copies;
  }
  // For gw_call. Those of an intercepted op go where the framework's own would.
  gw_error* WarningsOf(const CallOptions& options) {
    return warnings.handler && !options.intercepted ? &warnings : nullptr;
  }
  // Blocks until no hidden stream keeps memory that its runtime has let go of.
  void FlushLoans();

  ClearedByFork allows_shortcuts;
  ClearedByFork in_own_process{true};
  const std::shared_ptr<Tracer> tracer;  // may be null
  const Policy policy;
  const PluginHost host;
  const Rows rows;
  WarningSink warnings;
  UserMemory user_memory{*this};
  OpTable ops;
  Registry registry;
  const std::shared_ptr<Scheduler> scheduler;
  std::atomic<bool> has_embedder_context{false};  // see PluginOptions::context
};

// "what at file:line".
std::string IssuedAt(std::string_view what, const std::source_location& location);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_CORE_H_
