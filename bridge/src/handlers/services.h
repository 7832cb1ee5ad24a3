// What a runtime offers to the code that runs its ops. Its jobs refer to it, and end before it
// does.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_SERVICES_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_SERVICES_H_

#include <atomic>
#include <memory>
#include <source_location>
#include <string>

#include "bridge/src/legacy/plugin_set.h"
#include "bridge/src/schedule/job.h"
#include "bridge/src/schedule/user_memory.h"
#include "host_runtime/internal/base/fork.h"
#include "registry/internal/router.h"

namespace gangway::internal {

absl::Status InheritedRuntime();

struct Services {
  // Ledger rows for what happens outside any registered conversion.
  struct Rows {
    explicit Rows(Ledger& ledger);

    ConversionCounters& wait;
    ConversionCounters& private_copy;
    ConversionCounters& write_back;
    ConversionCounters& into;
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

  Services(RuntimeOptions options, std::shared_ptr<Devices> devices, Ref<Allocator> host_allocator,
           std::shared_ptr<Tracer> tracer);
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;
  ~Services();

  // Fails in a forked child. Call it before anything that takes a lock.
  absl::Status CheckProcess() const {
    return in_own_process.get() ? absl::OkStatus() : InheritedRuntime();
  }

  Router& router() const { return registry.router(); }
  GpuBackend* gpu() const { return host.devices->gpu(); }
  // For a device of an added kind that the runtime has.
  AddedDevices& added(Device device) const { return AddedDevices::Of(*host.devices, device); }
  ConversionContext Context(const CallOptions& options, Device device,
                            OpCounters* op = nullptr) const {
    return {router().environment(), options, device, rows.wait, op};
  }
  bool AllowsCopies(const CallOptions& options) const {
    return options.copy ? *options.copy != CopyPolicy::kNever : policy.allow_copies;
  }
  // Blocks until no hidden stream keeps memory that its runtime has let go of.
  void FlushLoans();

  ClearedByFork in_own_process{true};
  const std::shared_ptr<Tracer> tracer;  // may be null
  const Policy policy;
  const size_t max_pending_bytes;
  const bool verifies;
  const std::map<DType, Tolerance> tolerances;
  const std::vector<std::string> forced_to_fall_back;
  const PluginHost host;
  const Rows rows;
  WarningSink warnings;
  PluginSet plugins;
  Registry registry;
  const std::shared_ptr<Scheduler> scheduler;
  UserMemory user_memory{router(), *host.exposed, scheduler->sequencer()};
  std::atomic<bool> has_embedder_context{false};  // see PluginOptions::context
};

// "what at file:line".
std::string IssuedAt(std::string_view what, const std::source_location& location);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_SERVICES_H_
