// One run of an op: acquires its tensors, gives them to a handler, and finishes up after it.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_INVOCATION_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_INVOCATION_H_

#include <optional>

#include "call.h"
#include "llvm/ADT/DenseMap.h"

namespace gangway::internal {

class Handler;

// A tensor among the arguments.
struct Operand {
  // Whether its handle may keep `converted` for later ops.
  enum class Caching : uint8_t { kNever, kNew, kCached };

  Operand(HandleState& handle, size_t argument, AnyTensor tensor, bool written)
      : handle(&handle), tensor(std::move(tensor)), argument(argument), written(written) {}

  // What the kernel gets.
  const AnyTensor& given() const { return converted ? *converted : tensor; }
  // The caller's memory, if the op writes it. Null for an opaque value.
  const DenseTensor* target() const { return written ? tensor.box().memory() : nullptr; }
  // The same, with the buffers of a tensor of a user's type.
  absl::Span<const DenseTensor> targets() const {
    if (!written) return {};
    return target() != nullptr ? absl::MakeSpan(target(), 1) : tensor.box().buffers();
  }
  void Give(AnyTensor conversion, bool is_copy, Caching how) {
    converted = std::move(conversion);
    copied = is_copy;
    caching = how;
  }
  void DropConversion() {
    converted.reset();
    copied = false;
    caching = Caching::kNever;
  }

  HandleState* handle;
  AnyTensor tensor;  // the handle's value
  std::optional<AnyTensor> converted;
  uint32_t argument;
  bool written;
  bool copied = false;  // whether `converted` has memory of its own
  Caching caching = Caching::kNever;
};

class Invocation {
 public:
  enum class Patience : uint8_t {
    kOnlyIfQuick,
    kAny,
    kInTurn,  // it is part of something whose turn has come, so nothing pending is in its way
  };

  // `job` holds the op's place in the order. Without one, it runs only if nothing is in its way.
  Invocation(Services& services, const Call& call, Job* job, Patience patience)
      : services(services), call(call), job(job), patience_(patience) {}

  // `handlers` are the first for each kind of device, by its number. The last serves the rest.
  absl::Status Run(absl::Span<const Handler* const> handlers, Values& results);
  // Whether Run has done nothing, because the op needs a job.
  bool deferred() const { return deferred_; }
  // Whether a failure may have left the written operands half written.
  bool writing() const { return writing_; }

  // ---- For handlers ----

  // Whether the op must not go on, because the caller wanted it quick and it may not be.
  bool Defer(bool quick) { return deferred_ = patience_ == Patience::kOnlyIfQuick && !quick; }
  // Whether the operands are small, or on the op's GPU, so that acquiring them takes no wait.
  bool at_hand() const { return at_hand_; }
  // Whether the op and its operands are on the host, in memory that no device has used.
  bool all_on_host() const { return all_on_host_; }
  size_t operand_bytes() const { return operand_bytes_; }
  // For SampledTimer. Reading the clock would take much of a tiny op's time.
  uint64_t TimingWeight(const CostEstimate& cost, const BusyCounter& calls) const;

  // Runs `inner`, which stands for this call, on the same device and in the same turn. What becomes
  // of it shows in this invocation.
  absl::Status RunInstead(Call inner, const Handler& handler, Values& results) {
    return RunInstead(std::move(inner), device, handler, results);
  }
  absl::Status RunInstead(Call inner, Device on, const Handler& handler, Values& results);

  ConversionContext Context(Device on) const {
    return services.Context(*call.options, on, call.counters);
  }
  Router::Request Request(TensorType type, Device on) const;
  Router::Request DenseOn(Device on) const { return Request(DenseTypeOn(on), on); }
  // For any tensor, with no cache.
  absl::StatusOr<Router::Converted> Convert(AnyTensor tensor, Router::Request request) const;

  // No dense tensor can be such a view.
  bool ViewsALazyTensor() const {
    return call.Is(GW_OP_VIEW) && std::ranges::any_of(operands, [](const Operand& each) {
             const LegacyValue* legacy = AsLegacy(each.tensor);
             return legacy != nullptr && legacy->lazy();
           });
  }

  // Of the operands with that handle, the first that is written, or else the first. May be null.
  Operand* Find(const HandleState* handle);
  // The same for an operand's own handle.
  Operand& TwinOf(Operand& operand) { return may_have_twins_ ? *Find(operand.handle) : operand; }

  // Whether the operand can be given in that type and on that device as it is, or as a conversion
  // that its handle has cached.
  bool Reuse(Operand& operand, TensorType type, Device on);
  // For one that cannot.
  absl::Status Convert(Operand& operand, Router::Request& request);
  // For a result that is made of a copied operand's memory. Returns one that nothing else can see.
  absl::StatusOr<AnyTensor> KeepCopy(Operand& operand, AnyTensor result);
  // Gives a written operand's handle another value.
  absl::Status Rebind(Operand& operand, absl::StatusOr<AnyTensor> tensor);

  // Puts a dense tensor in the place of each written operand of a user's type, until the handlers
  // have returned. If that is a copy, it is then written back. It can be limited to one argument.
  absl::Status MakeWrittenDense(std::optional<size_t> argument = std::nullopt);

  void SetWriting(bool writing) { writing_ = writing; }
  // Tells a written operand's framework of a write that it will not make itself. It may object.
  absl::Status NoteWrite(const Operand& operand) const;

  Services& services;
  const Call& call;
  Job* const job;
  Device device;
  llvm::SmallVector<Operand, 4> operands;
  // Why the native kernel passed the call on, and why the plugin did on the device.
  absl::Status kernel_declined;
  absl::Status device_declined;
  bool fell_back = false;
  bool counted = false;    // among its op's calls
  uint64_t legacy_ns = 0;  // that the legacy op took, for a call that `wants_results`
  // What the call took without the work of checking or saving it, if there was any.
  uint64_t own_ns = 0;

 private:
  struct MadeDense {
    Operand* operand;
    AnyTensor own;
    AnyTensor dense;
    bool copied;
  };

  // These give false if the op must not go on: see `deferred_` and `failed_input_`.
  bool Acquire(const Value& value, size_t argument);
  bool AcquireList(const Value::List& list, size_t argument);
  bool AcquireInTurn(const TensorHandle& handle, size_t argument);
  bool AddOperand(HandleState& handle, size_t argument, AnyTensor value);
  bool PrepareToWrite(Operand& operand);
  absl::Status ChooseDevice();
  bool Fits(const AnyTensor& tensor, TensorType type, Device on) const;
  Operand* FindAmongMany(const HandleState* handle);
  absl::Status RestoreWritten(absl::Status status, Values& results);
  absl::Status WriteBack(const MadeDense& made);
  void KeepConversions(bool succeeded);
  void CountWrites() const;
  absl::Status HandBackOperands() const;
  // Adds the op, its tensors and its place in the source to an error.
  absl::Status Blame(const absl::Status& status) const;

  const Patience patience_;
  bool is_inner_ = false;  // see RunInstead
  bool deferred_ = false;
  bool writing_ = false;
  bool at_hand_ = true;
  bool all_on_host_ = true;
  bool may_have_twins_ = false;
  bool has_new_conversions_ = false;
  absl::Status failed_input_;
  size_t operand_bytes_ = 0;
  std::unique_ptr<llvm::DenseMap<const HandleState*, Operand*>> by_handle_;  // for a long list
  std::unique_ptr<std::vector<MadeDense>> made_dense_;
};

// Whether any two of its indices are one element.
bool RepeatsElements(const DenseTensor& tensor);

// The error for a view of an operand that had to be copied.
absl::Status DetachedView(const Operand& operand);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_INVOCATION_H_
