// Lets an op that knows nothing of a user's tensor type write a tensor of it.
#include "invocation.h"
#include "writes.h"

namespace gangway::internal {

[[gnu::noinline]] absl::Status Invocation::MakeWrittenDense(std::optional<size_t> argument) {
  for (Operand& operand : operands) {
    if (operand.target() != nullptr || operand.targets().empty() || &TwinOf(operand) != &operand ||
        operand.argument != argument.value_or(operand.argument)) {
      continue;
    }
    const Router::Request back = Request(operand.tensor.type(), operand.tensor.device());
    const auto dense = Convert(operand.tensor, DenseOn(operand.tensor.device()));
    absl::Status status = dense.status();
    if (dense.ok() && dense->copied) status = services.router().Plan(dense->tensor, back).status();
    if (!status.ok()) return Annotate(status, "cannot write ", operand.tensor.Describe());
    if (!made_dense_) made_dense_ = std::make_unique<std::vector<MadeDense>>();
    made_dense_->push_back({&operand, operand.tensor, dense->tensor, dense->copied});
    operand.tensor = dense->tensor;
  }
  return made_dense_ ? PrepareWrites(*this) : absl::OkStatus();
}

absl::Status Invocation::WriteBack(const MadeDense& made) {
  GW_ASSIGN_OR_RETURN(auto back, Convert(made.dense, Request(made.own.type(), made.own.device())));
  const absl::Span<const DenseTensor> from = back.tensor.box().buffers();
  const absl::Span<const DenseTensor> to = made.own.box().buffers();
  const auto alike = [](const DenseTensor& a, const DenseTensor& b) {
    return a.dtype() == b.dtype() && a.shape() == b.shape() && a.device() == b.device();
  };
  if (!std::ranges::equal(from, to, alike)) {
    return FailedPrecondition("cannot write ", made.own.Describe(), ": its new values, as a ",
                              made.own.type().name(), " tensor, have other buffers than it has");
  }
  for (size_t i = 0; i < to.size(); ++i) {
    GW_RETURN_IF_ERROR(CopyInto(services, Context(to[i].device()), from[i], to[i]));
    services.rows.write_back.RecordCopy(CopyReason::kWriteBack, to[i].size_bytes(), call.counters);
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status Invocation::RestoreWritten(absl::Status status, Values& results) {
  for (const MadeDense& made : *made_dense_) {
    Operand& operand = *made.operand;
    const DenseTensor& dense = *made.dense.box().memory();
    const auto is_same = [&](const AnyTensor& tensor) {
      return tensor.box().memory() != nullptr && SameElements(*tensor.box().memory(), dense);
    };
    dense.buffer()->state().conversion_holders.NoteWrite();
    if (made.copied || !is_same(operand.tensor)) operand.DropConversion();
    if (!is_same(operand.tensor)) {
      status.Update(FailedPrecondition("it would give ", made.own.Describe(),
                                       " another shape or other memory, which a ",
                                       made.own.type().name(), " tensor cannot follow"));
    }
    if (&operand.tensor.box() != &made.dense.box()) status.Update(Rebind(operand, made.own));
    operand.tensor = made.own;
    if (status.ok() && made.copied) status = WriteBack(made);
    for (Value& result : results) {
      ForEachTensor(result, [&](TensorHandle& handle) {
        if (const auto value = handle.state().Latest(); value && is_same(*value)) handle = made.own;
      });
    }
  }
  return status;
}

}  // namespace gangway::internal
