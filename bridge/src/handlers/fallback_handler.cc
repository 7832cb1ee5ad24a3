// The handlers that run an op in its plugin, and count that.
#include "bridge/src/legacy/copy_on_write.h"
#include "fallback.h"
#include "handler.h"

namespace gangway::internal {
namespace {

class FallbackHandler final : public Handler {
 public:
  // With no `next`, it takes every call to the host.
  FallbackHandler(const LegacyOp& op, Pointer next) : op_(op), next_(std::move(next)) {}

  [[gnu::flatten]] absl::Status Run(Invocation& invocation, Values& results) const override {
    if (invocation.call.original != nullptr) return RunOriginal(invocation, results);
    absl::Status status = RunInPlugin(invocation, results);
    if (!status.ok() && next_ && !invocation.device_declined.ok())
      status = next_->Run(invocation, results);
    return status;
  }

 private:
  absl::Status RunInPlugin(Invocation& invocation, Values& results) const {
    if (invocation.Defer(invocation.at_hand() && op_.cost.quick())) return absl::OkStatus();
    const Device device = next_ ? invocation.device : Device::Cpu();
    OpCounters& counters = *invocation.call.counters;
    const uint64_t weight = invocation.TimingWeight(op_.cost, counters.fallback_calls);
    const auto stopwatch =
        weight != 0 || invocation.call.wants_results ? Stopwatch() : std::optional<Stopwatch>();

    Fallback fallback(invocation, op_, device);
    if (device.is_gpu()) [[unlikely]] {
      absl::Status placed = fallback.Place();
      if (absl::IsUnimplemented(placed)) invocation.device_declined = placed;
      GW_RETURN_IF_ERROR(placed);
    }
    if (invocation.Defer(fallback.NeverWaits())) return absl::OkStatus();
    invocation.fell_back = true;
    absl::Status status = fallback.Run(results);
    if (!fallback.executed()) return status;

    Count(invocation);
    if (device != invocation.device) counters.host_placed_calls.Add();
    if (stopwatch) [[unlikely]] {
      const uint64_t ns = invocation.legacy_ns = stopwatch->ElapsedNs();
      counters.fallback_ns.Add(weight * ns);
      if (invocation.at_hand() && status.ok()) op_.cost.Note(ns);
    }
    return status;
  }

  [[gnu::flatten, gnu::noinline]] static absl::Status RunOriginal(Invocation& invocation,
                                                                  Values& results) {
    const Call& call = invocation.call;
    const SampledTimer timer(call.counters->fallback_ns,
                             call.tiny ? SampleWeight(call.counters->fallback_calls) : 1);
    const WriterScope writer(invocation.services.rows.copy_on_write,
                             invocation.services.AllowsCopies(*call.options), call.counters);
    invocation.fell_back = true;
    Count(invocation);
    if (!call.wants_results) return call.original->Run(nullptr);
    const Stopwatch stopwatch;
    absl::Status status = call.original->Run(&results);
    invocation.legacy_ns = stopwatch.ElapsedNs();
    return status;
  }

  static void Count(Invocation& invocation) {
    OpCounters& counters = *invocation.call.counters;
    counters.fallback_calls.Add();
    invocation.counted = true;
    if (const absl::Status& why = invocation.kernel_declined; !why.ok()) [[unlikely]] {
      counters.RecordDecline(ReasonForDeclining(why).value_or(MessageOf(why)));
    }
  }

  const LegacyOp& op_;
  const Pointer next_;
};

}  // namespace

Handler::Pointer FallbackOnDevice(const LegacyOp& op, Handler::Pointer next) {
  return std::make_unique<FallbackHandler>(op, std::move(next));
}

Handler::Pointer FallbackOnHost(const LegacyOp& op) {
  return std::make_unique<FallbackHandler>(op, nullptr);
}

}  // namespace gangway::internal
