#include "services.h"

#include "bridge/src/legacy/copy_on_write.h"
#include "bridge/src/legacy/lender.h"

namespace gangway::internal {
namespace {

// The threads of a large copy or kernel. Makes the default pool, if `queue` is null.
Team TeamOn(std::shared_ptr<WorkQueue>& queue) {
  constexpr int kMostThreads = 32;  // these loops wait for memory, which more would not speed up
  const bool is_default = !queue;
  if (is_default) queue = MakeThreadPool();
  return {queue, std::min(AvailableCores(), kMostThreads), /*only_for_workers=*/is_default};
}

Environment EnvironmentOf(Services& services, Ref<Allocator> host_allocator, Team team) {
  return {
      .ledger = services.host.ledger,
      .tracer = services.tracer.get(),
      .allow_copies = services.policy.allow_copies,
      .allow_host_syncs = services.policy.allow_host_syncs,
      .host_allocator = std::move(host_allocator),
      .cpu = {std::move(team)},
      .devices = services.host.devices,
      .flush_loans = [&services] { services.FlushLoans(); },
      .on_share = [&services](
                      const AnyTensor& source,
                      const AnyTensor& result) { services.user_memory.Tie(source, result); },
  };
}

}  // namespace

[[gnu::cold, gnu::noinline]] absl::Status InheritedRuntime() {
  return absl::FailedPreconditionError(
      "this runtime was made before the process forked, and its threads are in the parent. Create "
      "one in the child, or call Runtime::ResumeAfterFork.");
}

Services::Rows::Rows(Ledger& ledger)
    : wait(ledger.Conversion("wait_for_device", "gpu", "host")),
      private_copy(ledger.Conversion("private_copy", "tensor", "tensor")),
      write_back(ledger.Conversion("write_back", "argument", "tensor")),
      into(ledger.Conversion("copy_into", "result", "tensor")),
      copy_on_write(CopyOnWriteRow(ledger)),
      front_end_copy(ledger.Conversion("front_end_copy", "object", "tensor")),
      assign_adopt(ledger.Conversion("assign_adopt", "tensor", "variable")),
      assign_reuse(ledger.Conversion("assign_reuse", "tensor", "variable")),
      assign_allocate(ledger.Conversion("assign_allocate", "tensor", "variable")) {}

Services::WarningSink::WarningSink(std::function<void(std::string_view)> handler)
    : gw_error{[](gw_error* self, const char* message) {
        GuardedInBackground("RuntimeOptions::on_warning",
                            [&] { static_cast<WarningSink*>(self)->handler(message); });
      }},
      handler(std::move(handler)) {}

Services::Services(RuntimeOptions options, std::shared_ptr<Devices> devices,
                   Ref<Allocator> host_allocator, std::shared_ptr<Tracer> tracer)
    : tracer(std::move(tracer)),
      policy(std::move(options.policy)),
      max_pending_bytes(options.max_pending_bytes),
      verifies(options.verify),
      tolerances(std::move(options.tolerances)),
      forced_to_fall_back(std::move(options.force_fallback)),
      host{std::move(devices), std::make_shared<ExposedBuffers>(), std::make_shared<Ledger>(),
           policy.allow_copies},
      rows(*host.ledger),
      warnings(std::move(options.on_warning)),
      registry(EnvironmentOf(*this, std::move(host_allocator), TeamOn(options.work_queue))),
      scheduler(std::make_shared<Scheduler>(options, this->tracer)) {
  if (gpu() != nullptr) gpu()->Attach();
}

Services::~Services() {
  if (gpu() != nullptr) gpu()->Detach();
  for (const Device device : host.devices->All()) {
    if (device.is_added() && device.ordinal() == 0) added(device).Close();
  }
}

void Services::FlushLoans() {
  for (const LoadedPlugin* loaded : plugins.All()) loaded->plugin->lender().Flush();
}

[[gnu::cold, gnu::noinline]] std::string IssuedAt(std::string_view what,
                                                  const std::source_location& location) {
  if (location.line() == 0) return std::string(what);
  return Cat(what, " at ", location.file_name(), ":", location.line());
}

}  // namespace gangway::internal
