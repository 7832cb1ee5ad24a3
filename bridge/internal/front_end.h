// What Gangway's own front ends ask of a runtime beyond its public interface.
#ifndef GANGWAY_BRIDGE_INTERNAL_FRONT_END_H_
#define GANGWAY_BRIDGE_INTERNAL_FRONT_END_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "gangway/runtime.h"
#include "host_runtime/internal/base/status.h"

namespace gangway {

// Who is given a DLPack tensor.
enum class Consumer : uint8_t {
  kVersioned,
  kUnversioned,
  // These keep it as a value that never changes, and need it aligned to 64 bytes:
  kImmutable,          // in row-major order
  kImmutablePermuted,  // or in that of a transposition
};

class FrontEnd {
 public:
  // What a call does besides giving results.
  struct Effects {
    bool any() const { return stateful || writes(); }
    bool writes() const { return !written.empty(); }
    // Attributes count on from the arguments.
    bool Writes(size_t argument) const { return writes() && written[argument]; }

    bool stateful = false;
    bool aliases = false;  // a result or a written argument will be made of another argument
    bool blocks = false;   // see GW_OP_BLOCKS
    absl::InlinedVector<bool, 16> written;
  };

  explicit FrontEnd(Runtime& runtime) : core_(*runtime.core_) {}

  internal::Core& core() const { return core_; }

  // Whether the op is known to have no effects, whatever its arguments, unless they have kInto.
  // Never waits.
  bool IsPure(std::string_view op) const;
  // Asks the op's plugin and kernels. It looks at no tensor.
  absl::StatusOr<Effects> EffectsOf(std::string_view op, absl::Span<const Value> args,
                                    absl::Span<const Attr> attrs) const;

  // For each result in the op's schema: 0 if it has no tensor, 1 for a tensor, 2 for a list of
  // them.
  absl::StatusOr<std::vector<int>> TensorDepthsOfResults(std::string_view op) const;

  // Whether no pending op reads or writes the tensor.
  static bool IsIdle(const TensorHandle& tensor);
  // The tensor, once no op issued so far stands in the way of `access`.
  static Async<AnyTensor> When(const TensorHandle& tensor, Access access);
  // Its value, even if a write has still to change that. Nothing if it is pending or has failed.
  static std::optional<AnyTensor> Latest(const TensorHandle& tensor);
  static bool IsReadOnly(const AnyTensor& tensor);
  // The dense memory that the tensor is known to be made of, or null.
  static const DenseTensor* KnownMemory(const AnyTensor& tensor);
  // The tensor's device, if someone outside Gangway can change it. Never waits, and gives nothing
  // for a result that is not there yet.
  static std::optional<Device> WhereWritable(const TensorHandle& tensor);
  // Whether this thread is running an op, which other threads would wait for in vain.
  static bool InsideOp();
  // The framework's own handle, if its users hold the tensor and it is copy-on-write. Else null.
  static void* CopyOnWriteHandle(const AnyTensor& tensor);

  // Call it before handing out a tensor's memory to be written. If an immutable value is made of
  // that, and copies are allowed, it moves the tensor to a private copy. Waits for the tensor.
  absl::Status MoveIfHeld(const TensorHandle& tensor) const;
  // False if that has nothing to do. Never waits.
  static bool MayBeHeld(const TensorHandle& tensor);

  // For the error of a write or a stateful op whose caller has stopped waiting for it.
  void NoteUnheard(const absl::Status& error, std::string_view op) const;

  // Runtime::ToUnversionedDLPack, for any consumer but the first kind. An immutable one freezes the
  // memory, and gets a copy of what others can write unless CopyPolicy::kNever says they will not.
  absl::StatusOr<DLManagedTensor*> ToUnversionedDLPack(const TensorHandle& tensor,
                                                       Consumer consumer,
                                                       const CallOptions& options) const;
  // Why an eager export would copy a tensor whose dense form takes no copy, if it would.
  static std::optional<CopyReason> WhyExportCopies(const AnyTensor& tensor, Consumer consumer);

  // Registry::Explain, with CallOptions::eager taken into account.
  absl::StatusOr<Plan> Explain(const AnyTensor& tensor, TensorType to,
                               const CallOptions& options) const;

  // Call it before a copy that the runtime does not make. It counts that, or fails if it is
  // forbidden.
  absl::Status RecordCopy(CopyReason reason, size_t bytes) const;
  // Calls `write`, and takes the copies that it makes of copy-on-write memory for this runtime's.
  void RunAsWriter(absl::FunctionRef<void()> write) const;

 private:
  internal::Core& core_;
};

}  // namespace gangway

#endif  // GANGWAY_BRIDGE_INTERNAL_FRONT_END_H_
