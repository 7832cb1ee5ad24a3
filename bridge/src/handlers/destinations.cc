// Gets an op's results to where the caller wants them: see kInto.
#include <algorithm>

#include "fallback.h"
#include "handler.h"
#include "writes.h"

namespace gangway::internal {
namespace {

// One call that has kInto.
class Delivery final : Original {
 public:
  explicit Delivery(Invocation& invocation) : invocation_(invocation), inner_(invocation.call) {}

  absl::Status Run(const Handler& next, bool plugin_may_write, Values& results) {
    GW_RETURN_IF_ERROR(TakeOutDestinations());
    const Call& call = invocation_.call;
    std::vector<DenseTensor> offered;
    if (AreFitToWriteDirectly()) {
      for (const Operand* each : destinations_) offered.push_back(*each->target());
      inner_.destinations = &offered;
    }
    if (!offered.empty() && plugin_may_write && !call.has_numbers && !inner_.writes()) {
      direct_.emplace(invocation_, *call.legacy, invocation_.device, GW_CALL_INTO);
      if (direct_->TakesDestinations() && (invocation_.device.is_host() || direct_->Place().ok()))
        inner_.original = this;
      inner_.wants_results = true;
    }
    GW_RETURN_IF_ERROR(invocation_.RunInstead(inner_, next, results));
    return Deliver(results);
  }

 private:
  absl::Status Run(Values* results) override {
    Values none;
    GW_RETURN_IF_ERROR(direct_->Run(none));
    for (const Operand* each : destinations_) results->emplace_back(each->tensor);
    return absl::OkStatus();
  }

  // Makes the inner call, and makes the destinations ready to be written.
  absl::Status TakeOutDestinations() {
    const Call& call = invocation_.call;
    const auto* into = std::ranges::find(call.attrs, std::string_view(kInto), &Attr::name);
    const size_t index = call.args.size() + (into - call.attrs.begin());
    attrs_.assign(call.attrs.begin(), into);
    attrs_.insert(attrs_.end(), into + 1, call.attrs.end());
    inner_.attrs = attrs_;
    inner_.has_into = false;
    inner_.written = {};
    for (size_t i = 0; i < call.args.size() + attrs_.size(); ++i) {
      if (call.Writes(i < index ? i : i + 1)) inner_.written.Add(i);
    }

    const auto* list = into->value.As<Value::List>();
    for (Operand& operand : invocation_.operands) {
      if (operand.argument == index) destinations_.push_back(&operand);
    }
    if (destinations_.size() != (list != nullptr ? list->size() : 1))
      return InvalidArgument("'", kInto, "' needs a tensor, or a list of them");
    GW_RETURN_IF_ERROR(PrepareWrites(invocation_));
    GW_RETURN_IF_ERROR(invocation_.MakeWrittenDense(index));
    for (Operand* each : destinations_) {
      if (each->target() == nullptr || each->tensor.box().traits().lazy ||
          RepeatsElements(*each->target())) {
        return InvalidArgument("cannot write a result into ", each->tensor.Describe(),
                               ": it is opaque, lazy or broadcast");
      }
      GW_RETURN_IF_ERROR(invocation_.NoteWrite(*each));
    }
    return absl::OkStatus();
  }

  // A kernel takes its result for compact and aligned memory that none of its inputs has.
  bool AreFitToWriteDirectly() const {
    const auto may_overlap = [](const Operand& destination, const Operand& other) {
      const LegacyValue* legacy = AsLegacy(other.tensor);
      if (&other == &destination || other.tensor.dtype() == DType::kString ||
          (legacy != nullptr && legacy->plugin().immutable())) {
        return false;
      }
      TensorBox& box = other.tensor.box();
      box.traits();  // which finds a legacy value's memory
      const auto parts = box.memory() != nullptr ? absl::MakeSpan(box.memory(), 1) : box.buffers();
      return parts.empty() || std::ranges::any_of(parts, [&](const DenseTensor& part) {
               return MayOverlap(*destination.target(), part);
             });
    };
    return std::ranges::all_of(destinations_, [&](const Operand* each) {
      const DenseTensor& target = *each->target();
      return each->tensor.device() == invocation_.device && target.layout().is_compact() &&
             target.size_bytes() != 0 && BitWidth(target.dtype()) >= 8 &&
             reinterpret_cast<uintptr_t>(target.data()) % (BitWidth(target.dtype()) / 8) == 0 &&
             std::ranges::none_of(invocation_.operands,
                                  [&](const Operand& other) { return may_overlap(*each, other); });
    });
  }

  // The result as a dense tensor that can be copied to its destination. Nothing if it is there.
  absl::StatusOr<std::optional<AnyTensor>> SourceFor(size_t index, const TensorHandle& handle) {
    const Operand& destination = *destinations_[index];
    GW_ASSIGN_OR_RETURN(const AnyTensor result, handle.state().Get());
    if (result.dtype() != destination.tensor.dtype() ||
        result.shape() != destination.tensor.shape()) {
      return InvalidArgument("result ", index, " is ", result.dtype(), ToString(result.shape()),
                             ", and cannot go into ", destination.tensor.Describe());
    }
    Router::Request request = invocation_.DenseOn(destination.tensor.device());
    GW_ASSIGN_OR_RETURN(Router::Converted source, invocation_.Convert(result, request));
    const DenseTensor& memory = *source.tensor.box().memory();
    if (memory.size_bytes() == 0 || SameElements(memory, *destination.target()))
      return std::nullopt;
    if (!invocation_.services.AllowsCopies(*inner_.options)) {
      return FailedPrecondition("result ", index, " could not be made in its destination (into). ",
                                "Allow a copy (CopyPolicy::kIfNeeded).");
    }
    const auto overlaps = [&](const Operand* each) { return MayOverlap(memory, *each->target()); };
    if (std::ranges::none_of(destinations_, overlaps)) return std::optional(source.tensor);
    request.copy = CopyPolicy::kAlways;
    request.always_reason = CopyReason::kInto;
    GW_ASSIGN_OR_RETURN(source, invocation_.Convert(source.tensor, request));
    return std::optional(source.tensor);
  }

  // Looks at every result before it copies any.
  absl::Status Deliver(Values& results) {
    std::vector<TensorHandle*> tensors;
    for (Value& result : results)
      ForEachTensor(result, [&](TensorHandle& each) { tensors.push_back(&each); });
    if (tensors.size() < destinations_.size()) {
      return InvalidArgument("'", kInto, "' has ", destinations_.size(),
                             " tensors, and the op gave ", tensors.size());
    }
    std::vector<std::optional<AnyTensor>> sources(destinations_.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      GW_ASSIGN_OR_RETURN(sources[i], SourceFor(i, *tensors[i]));
    }
    invocation_.SetWriting(true);
    for (size_t i = 0; i < sources.size(); ++i) {
      const Operand& destination = *destinations_[i];
      *tensors[i] = destination.tensor;
      if (!sources[i]) continue;
      GW_RETURN_IF_ERROR(CopyInto(invocation_.services,
                                  invocation_.Context(destination.tensor.device()),
                                  *sources[i]->box().memory(), *destination.target()));
      invocation_.services.rows.into.RecordCopy(CopyReason::kInto, sources[i]->size_bytes(),
                                                inner_.counters);
    }
    return absl::OkStatus();
  }

  Invocation& invocation_;
  Call inner_;
  std::vector<Attr> attrs_;
  std::vector<Operand*> destinations_;
  std::optional<Fallback> direct_;
};

}  // namespace

Handler::Pointer WithDestinations(bool plugin_may_write, const Handler::Pointer& next) {
  return HandlerOf([plugin_may_write, next](Invocation& invocation, Values& results) {
    if (!invocation.call.has_into) return next->Run(invocation, results);
    if (invocation.Defer(/*quick=*/false)) return absl::OkStatus();
    return Delivery(invocation).Run(*next, plugin_may_write, results);
  });
}

}  // namespace gangway::internal
