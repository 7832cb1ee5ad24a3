// What Gangway's own front ends, such as the Python package, ask of a runtime beyond running ops.
#ifndef GANGWAY_INTERNAL_FRONT_END_H_
#define GANGWAY_INTERNAL_FRONT_END_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "gangway/runtime.h"

namespace gangway {

class FrontEnd {
 public:
  // What a call does besides giving results.
  struct Effects {
    bool any() const { return stateful || writes(); }
    bool writes() const { return !written.empty(); }
    // Attributes count on from the arguments.
    bool Writes(size_t argument) const { return !written.empty() && written[argument]; }

    bool stateful = false;
    bool aliases = false;  // a result or a written argument will be made of another argument
    bool blocks = false;   // see GW_OP_BLOCKS
    absl::InlinedVector<bool, 16> written;
  };

  explicit FrontEnd(Runtime& runtime) : core_(*runtime.core_) {}

  // Asks the op's plugin and kernels. It looks at no tensor.
  absl::StatusOr<Effects> EffectsOf(std::string_view op, absl::Span<const Value> args,
                                    absl::Span<const Attr> attrs) const;

  // The tensor's device, if someone outside Gangway can change it. Never waits, and gives nothing
  // for a result that is not there yet.
  static std::optional<Device> WhereWritable(const TensorHandle& tensor);
  // Whether this thread is running an op, which other threads would wait for in vain.
  static bool InsideOp();
  // The framework's own handle, if its users hold the tensor and it is copy-on-write. Else null.
  static void* CopyOnWriteHandle(const AnyTensor& tensor);

  // For the error of a write or a stateful op whose caller has stopped waiting for it.
  void NoteUnheard(const absl::Status& error, std::string_view op) const;

  // Registry::Explain, with CallOptions::eager taken into account.
  absl::StatusOr<Plan> Explain(const AnyTensor& tensor, TensorType to,
                               const CallOptions& options) const;

  // Call it before a copy that the runtime does not make. It counts that, or fails if it is
  // forbidden.
  absl::Status RecordCopy(CopyReason reason, size_t bytes) const;
  // Calls `run` as a fallback of `op`, unless that is forbidden.
  absl::Status RunAsFallback(std::string_view op, absl::FunctionRef<void()> run) const;
  // Calls `write`, and takes the copies that it makes of copy-on-write memory for this runtime's.
  void RunAsWriter(absl::FunctionRef<void()> write) const;

 private:
  internal::Core& core_;
};

}  // namespace gangway

#endif  // GANGWAY_INTERNAL_FRONT_END_H_
