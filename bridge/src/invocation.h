// One run of an op, once its turn has come: its tensors, and the forms that they take for it.
#ifndef GANGWAY_BRIDGE_SRC_INVOCATION_H_
#define GANGWAY_BRIDGE_SRC_INVOCATION_H_

#include <optional>

#include "abi_call.h"
#include "core.h"
#include "llvm/ADT/DenseMap.h"

namespace gangway::internal {

// The most that an op may read on the host and still count as small.
inline constexpr size_t kSmallBytes = size_t{64} << 10;

// An op as it was issued. Borrows everything.
struct Call {
  Call(absl::Span<const Value> args, absl::Span<const Attr> attrs, const CallOptions& options,
       std::source_location location)
      : args(args), attrs(attrs), options(&options), location(location) {}
  // Calls `visit(const TensorHandle&, size_t argument)`. Attributes count on from the arguments.
  template <typename Visitor>
  void ForEachTensor(Visitor visit) const {
    for (size_t i = 0; i < args.size() + attrs.size(); ++i) {
      internal::ForEachTensor(argument(i), [&](const TensorHandle& tensor) { visit(tensor, i); });
    }
  }
  const Value& argument(size_t i) const {
    return i < args.size() ? args[i] : attrs[i - args.size()].value;
  }
  bool Writes(size_t argument) const {
    return !effects.empty() && (effects[argument] & GW_ARG_WRITTEN) != 0;
  }
  bool stateful() const { return legacy != nullptr && (legacy->flags & GW_OP_STATEFUL) != 0; }
  bool has_effects() const { return !effects.empty() || stateful(); }

  const Op* op = nullptr;
  // What the op was then, which is what its place in the order was worked out from.
  std::array<const NativeKernel*, 2> kernels{};
  const LegacyOp* legacy = nullptr;

  absl::Span<const Value> args;
  absl::Span<const Attr> attrs;
  const CallOptions* options;
  std::source_location location;
  AbiCall::Flags effects;  // empty if it writes nothing
  const gw_thread_state* thread_state = nullptr;
  bool args_given_up = false;  // the caller will not use them again
};

// Finds the op, and what the call writes.
absl::Status Resolve(Core& core, std::string_view name, Call& call);

// A tensor among the arguments.
struct Operand {
  Operand(HandleState& handle, size_t argument, AnyTensor tensor, bool written)
      : handle(&handle), argument(argument), tensor(std::move(tensor)), written(written) {}
  HandleState* handle;
  size_t argument;
  AnyTensor tensor;  // the handle's value
  bool written;

  std::optional<AnyTensor> form;  // what the kernel gets
  bool copied = false;            // whether that has memory of its own
  enum class Origin : uint8_t { kOwn, kConverted, kCache } origin = Origin::kOwn;
  std::optional<DenseTensor> target;  // for a written operand, the caller's memory
};

class Invocation {
 public:
  // `job` is null for an op that writes nothing and had nothing to wait for.
  Invocation(Core& core, const Call& call, Job* job) : core(core), call(call), job(job) {}

  absl::StatusOr<Values> Run();
  // Nothing, and no effect, unless the op is known to be quick and can wait for nothing.
  std::optional<absl::StatusOr<Values>> RunIfQuick();

  // ---- For native.cc and fallback.cc ----

  ConversionContext Context(Device on) const {
    return core.Context(*call.options, on, &call.op->counters);
  }
  Router::Request Request(TensorType type, Device on) const;

  // Of the operands with that handle, the first that is written, or else the first. May be null.
  Operand* Find(const HandleState* handle);

  // Gives the operand a form of that type and device: its own value, a cached one, or a new one.
  absl::Status Load(Operand& operand, const Router::Request& request);
  // For a result that is made of a copied operand's memory. Returns one that nothing else can see.
  absl::StatusOr<AnyTensor> KeepCopy(Operand& operand, AnyTensor result);
  // Caches the forms that were made, and drops those that the op's writes have made stale.
  void UpdateCaches();

  // Adds the op, its tensors and its place in the source to an error.
  absl::Status Blame(const absl::Status& status) const;

  // Whether a failure from here on may have left the written operands half written.
  void SetWriting(bool writing) { writing_ = writing; }
  // Tells a written operand's framework of a write that it will not make itself. It may object.
  absl::Status NoteWrite(const Operand& operand) const;
  // Whether the op must not go on, because the caller wanted it quick and it may not be.
  bool Defer(bool quick) { return deferred_ = only_if_quick_ && !quick; }
  // Whether getting the operands to `device` takes no time to speak of, and no wait.
  bool OperandsAtHand() const;
  size_t OperandBytes() const;

  Core& core;
  const Call& call;
  Job* const job;
  Device device;
  absl::InlinedVector<Operand, 3> operands;

 private:
  absl::Status ReadOperands();
  Device ChooseDevice() const;
  absl::StatusOr<Values> Dispatch();
  absl::StatusOr<Values> DispatchTraced();
  void CountWrites() const;
  absl::Status HandBackOperands() const;

  llvm::SmallDenseMap<const HandleState*, size_t, 8> positions_;  // for Find
  bool only_if_quick_ = false;
  bool deferred_ = false;
  bool writing_ = false;
  bool fell_back_ = false;
};

// The error for a view of an operand that had to be copied.
absl::Status DetachedView(const Operand& operand);

// Sets `declined` if the error that it gives is a reason to fall back.
absl::StatusOr<Values> RunNative(Invocation& invocation, const NativeKernel& kernel,
                                 bool& declined);
absl::StatusOr<Values> RunFallback(Invocation& invocation, const LegacyOp& op, bool declined);
// The last step of RunFallback, for an op that has run on the host with its operands' forms.
absl::Status SettleResults(Invocation& invocation, const LegacyOp& op, AbiResults& results);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_INVOCATION_H_
