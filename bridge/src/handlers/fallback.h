// One run of an op in its plugin.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_FALLBACK_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_FALLBACK_H_

#include "aliases.h"
#include "invocation.h"

namespace gangway::internal {

inline LegacyValue& Given(const Operand& operand) {
  return static_cast<LegacyValue&>(operand.given().box());
}

class Fallback {
 public:
  // `device` is the invocation's, or else the host. `flags` are GW_CALL_*.
  Fallback(Invocation& invocation, const LegacyOp& op, Device device, uint32_t flags = 0);
  Fallback(const Fallback&) = delete;
  Fallback& operator=(const Fallback&) = delete;
  ~Fallback();

  // ---- In fallback.cc: lending the operands, and running the op ----

  // On a GPU. kUnimplemented if the plugin has no kernel for the call there.
  absl::Status Place();
  // With GW_CALL_INTO.
  bool TakesDestinations() const;
  // Whether nothing in Run would wait for a device.
  bool NeverWaits() const;
  absl::Status Run(Values& values);
  // False if the call was refused before the plugin saw it.
  bool executed() const { return executed_; }

 private:
  bool on_stream() const { return device_.is_gpu() && plugin_.takes_stream(); }
  // The operand's value, if it is in this plugin already.
  LegacyValue* Own(const Operand& operand) const {
    LegacyValue* legacy = AsLegacy(operand.tensor);
    return legacy != nullptr && &legacy->plugin() == &plugin_ ? legacy : nullptr;
  }
  // Whether the plugin must not be left with the operand's own memory. See CallOptions::eager.
  bool MustNotKeep(const Operand& operand) const;
  bool IsReadInPlace(const Operand& operand) const {
    return MustNotKeep(operand) && !operand.copied;
  }

  absl::Status RunOnStream(Values& values);
  absl::Status RunOnCopies(Values& values);
  absl::Status Lend();
  absl::Status LendWritten();
  Device DeviceFor(const Operand& operand) const;
  absl::Status Lend(Operand& operand);
  absl::Status LendOwnForWriting(Operand& operand, LegacyValue& own);
  absl::Status CheckCopies() const;
  absl::Status ExecuteAndAdopt(Values& values);
  absl::Status Execute(gw_result_sink* sink);
  absl::Status ExecuteOnGpu(gw_result_sink* sink);
  absl::Status CallPlugin(gw_result_sink* sink, void* stream);
  absl::Status WaitForDevices() const;
  absl::Status ReclaimAndRetry(const absl::Status& error, gw_result_sink* sink);
  static void ReleaseArgs(void* self);

  // ---- In adopt_results.cc: working out what the results are made of ----

  absl::Status AdoptResults(AbiResults& results);
  absl::Status AdoptPossibleAliases(AbiResults& results);
  absl::StatusOr<AnyTensor> AdoptResult(const Ref<LegacyValue>& result, const Aliases& aliases);
  absl::StatusOr<AnyTensor> WrittenArgument(gw_handle* handle) const;
  absl::StatusOr<bool> Detach(AbiResults& results);
  absl::Status AddOperands(Aliases& aliases) const;
  absl::Status TieToOpaque(LegacyValue& value, const Aliases& aliases);
  absl::Status Track(LegacyValue& value, const Ref<Buffer>& alias);
  absl::Status AwaitPinnedMemory(const AbiResults& results);

  // ---- In adopt_writes.cc: bringing written operands up to date ----

  absl::Status AdoptWrites();
  absl::Status AdoptWrite(Operand& operand, const Aliases& aliases);
  absl::Status Relocate(LegacyValue& fresh, const LegacyValue& before, Aliases::Member base);
  absl::Status WriteBack(Operand& operand, const AnyTensor& before);
  absl::Status Resize(Operand& operand, const DenseTensor& written);

  Invocation& invocation_;
  Services& services_;
  const Call& call_;
  const absl::Span<Operand> operands_;
  const LegacyOp& op_;
  Plugin& plugin_;
  const Device device_;
  // An op with effects may keep an operand where no result shows it, and cannot be run again.
  bool copies_writable_ = call_.has_effects();
  bool any_copied_ = false;
  bool executed_ = false;
  bool waited_ = false;  // for a hidden stream
  uint32_t outcome_ = 0;
  AbiCall abi_;
  std::unique_ptr<PreparedOp> prepared_;  // null unless the plugin prepares ops
  AbiCall::Flags placement_;
  Ref<Event> event_;  // after the op's work, if a plugin that takes a stream has queued any
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_FALLBACK_H_
