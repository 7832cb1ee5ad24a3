// Holds a user's kernel to the legacy op: in the calls that it gets, and the tensors that it
// returns.
#include "handler.h"

namespace gangway::internal {
namespace {

// Null if it is not known to have dense memory.
const DenseTensor* MemoryBehind(const AnyTensor& tensor) {
  if (const DenseTensor* memory = tensor.box().memory()) return memory;
  LegacyValue* legacy = AsLegacy(tensor);
  if (legacy == nullptr || legacy->lazy() || !IsDense(tensor.dtype())) return nullptr;
  return legacy->FindMemory().value_or(nullptr);
}

bool Aliases(const DenseTensor& result, const Operand& operand) {
  const DenseTensor* memory = MemoryBehind(operand.tensor);
  return memory != nullptr && MayOverlap(*memory, result);
}

bool CouldBeWritten(const Invocation& invocation, const DenseTensor& result) {
  return std::ranges::any_of(invocation.operands, [&](const Operand& each) {
    if (!each.written) return false;
    const DenseTensor* memory = MemoryBehind(each.tensor);
    if (memory == nullptr) return true;
    if (memory->shape() != result.shape()) return false;
    return result.size_bytes() == 0 || MayOverlap(*memory, result);
  });
}

bool NeedsCopy(const Invocation& invocation, const Parameter& parameter,
               const DenseTensor& result) {
  const auto aliased = [&](const Operand& each) { return Aliases(result, each); };
  if (!invocation.call.legacy->plugin().immutable()) {
    if (RepeatsElements(result) && std::ranges::none_of(invocation.operands, aliased)) return true;
    if (!parameter.Is(GW_PARAMETER_FRESH)) return false;
  }
  return std::ranges::any_of(invocation.operands, [&](const Operand& each) {
    return !each.written && aliased(each) && !each.tensor.box().traits().read_only;
  });
}

absl::Status ConformResult(Invocation& invocation, const Parameter& parameter,
                           TensorHandle& result) {
  GW_ASSIGN_OR_RETURN(AnyTensor tensor, result.state().Get());
  const DenseTensor* memory = MemoryBehind(tensor);
  if (memory == nullptr) return absl::OkStatus();
  if (parameter.Is(GW_PARAMETER_WRITTEN)) {
    if (CouldBeWritten(invocation, *memory)) return absl::OkStatus();
    return InvalidArgument(
        "its kernel returned a new tensor, where the op's result is the argument that it writes. "
        "Write that argument and return it, or decline if it has the wrong shape.");
  }
  if (!NeedsCopy(invocation, parameter, *memory)) return absl::OkStatus();
  Router::Request request = invocation.DenseOn(tensor.device());
  if (request.copy == CopyPolicy::kNever) {
    return FailedPrecondition("its kernel returned ", tensor.Describe(),
                              " in memory that is not its own, and copies are forbidden");
  }
  request.copy = CopyPolicy::kAlways;
  GW_ASSIGN_OR_RETURN(Router::Converted converted, invocation.Convert(std::move(tensor), request));
  result = std::move(converted.tensor);
  return absl::OkStatus();
}

}  // namespace

[[gnu::noinline]] bool WritesOverItself(const Invocation& invocation) {
  AddressIndex<const DenseTensor*> written;  // no two of which overlap
  const auto clashes = [&](const DenseTensor& memory, bool is_written) {
    if (is_written && RepeatsElements(memory)) return true;
    const AddressRange range = RangeOf(memory);
    // As in PyTorch, one with gaps is not compared. It may well be interleaved with the other.
    if (memory.size_bytes() == 0 || range.end - range.begin > memory.size_bytes()) return false;
    const DenseTensor* other = nullptr;
    written.ForEachOverlap(range, [&](AddressRange /*its*/, const DenseTensor* each) {
      other = each;
      return false;
    });
    if (other == nullptr && is_written) written.Add(range, &memory);
    return other != nullptr && !SameElements(*other, memory);
  };
  for (const bool is_written : {true, false}) {
    for (const Operand& operand : invocation.operands) {
      if (operand.written != is_written) continue;
      const LegacyValue* legacy = AsLegacy(operand.tensor);
      if (legacy != nullptr && legacy->NeedsWait()) continue;  // It is immutable.
      const DenseTensor* memory = MemoryBehind(operand.tensor);
      for (const DenseTensor& part :
           memory != nullptr ? absl::MakeSpan(memory, 1) : operand.tensor.box().buffers()) {
        if (clashes(part, is_written)) return true;
      }
    }
  }
  return false;
}

[[gnu::noinline]] absl::Status ConformResults(Invocation& invocation, Values& results) {
  const Call& call = invocation.call;
  if (call.legacy == nullptr || !call.schema->results()) return absl::OkStatus();
  absl::Status status;
  for (size_t i = 0; i < results.size(); ++i) {
    ForEachTensor(results[i], [&](TensorHandle& each) {
      status.Update(ConformResult(invocation, (*call.schema->results())[i], each));
    });
  }
  return status;
}

}  // namespace gangway::internal
