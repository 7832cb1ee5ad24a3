// Runs an op, after making its tensors look to PyTorch as they would in a plain PyTorch program.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "dispatch.h"
#include "error.h"
#include "op.h"
#include "storage.h"
#include "tensors.h"
#include "thread_state.h"
#include "types.h"
#include "values.h"

namespace gangway::pytorch {
namespace {

// Calls `visit` on each dense tensor in an argument or a result. It may replace the tensor.
template <typename Visit>
void ForEachDense(c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (OpaqueKind(value.toTensor()) == nullptr) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list = value.toList();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.extract(i);
      ForEachDense(item, visit);
      list.set(i, std::move(item));
    }
  }
}

at::Tensor OnStorage(const at::Tensor& tensor, c10::Storage storage) {
  at::Tensor moved = Alias(tensor);
  moved.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  return moved;
}

struct Bytes {
  uintptr_t begin;
  uintptr_t end;

  bool Overlap(Bytes other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

Bytes BytesOf(const c10::Storage& storage) {
  const auto begin = reinterpret_cast<uintptr_t>(storage.data());
  return {begin, begin + storage.nbytes()};
}

Bytes BytesOf(const at::Tensor& tensor) {
  const uintptr_t begin =
      BytesOf(tensor.storage()).begin + tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + Extent(tensor)};
}

// The dense tensors that a call writes.
class Writes {
 public:
  void Add(const at::Tensor& tensor) {
    writes_.push_back({tensor, tensor.storage(), at::DimVector(tensor.sizes()),
                       at::DimVector(tensor.strides()), tensor.storage_offset()});
  }
  // Call it after the last Add.
  void Sort() {
    std::ranges::sort(writes_, {}, Start);
    uintptr_t reach = 0;
    for (Write& write : writes_) write.reach = reach = std::max(reach, BytesOf(write.storage).end);
  }

  // PyTorch finds overlap between an input and an output only within one StorageImpl, and Gangway
  // may have wrapped their memory twice. Moves such an input to the output's storage. Returns
  // whether it shares a written storage now.
  bool Join(at::Tensor& input) const {
    const Bytes own = BytesOf(input.storage());
    const std::ranges::subrange near(
        std::ranges::lower_bound(writes_, own.begin, {}, &Write::reach),
        std::ranges::upper_bound(writes_, own.end, {}, Start));
    const auto shares = [&](const Write& write) { return input.is_alias_of(write.tensor); };
    if (std::ranges::any_of(near, shares)) return true;
    for (const Write& write : near) {
      const Bytes storage = BytesOf(write.storage);
      if (!storage.Overlap(own)) continue;
      const Bytes read = BytesOf(input);
      const uintptr_t offset = read.begin - storage.begin;
      if (read.begin >= storage.begin && read.end <= storage.end &&
          offset % input.itemsize() == 0) {
        input = OnStorage(input, write.storage);
        input.unsafeGetTensorImpl()->set_storage_offset(
            static_cast<int64_t>(offset / input.itemsize()));
        return true;
      }
      if (read.Overlap(BytesOf(write.tensor))) {
        Fail(GW_INVALID_ARGUMENT, "the input ", Describe(input), " partly overlaps the written ",
             Describe(write.tensor), ". Clone the input first.");
      }
    }
    return false;
  }

  // PyTorch changes a shape before it grows the storage, so a resize that fails would leave a
  // tensor that reaches past its memory.
  void UndoFailedResizes() const {
    for (const Write& write : writes_) {
      if (FitsStorage(write.tensor)) continue;
      c10::TensorImpl* impl = write.tensor.unsafeGetTensorImpl();
      impl->set_storage_keep_dtype(write.storage);
      impl->set_sizes_and_strides(write.shape, write.strides, write.offset);
    }
  }

 private:
  // A tensor, and what it was before the call.
  struct Write {
    at::Tensor tensor;
    c10::Storage storage;
    at::DimVector shape;
    at::DimVector strides;
    int64_t offset;
    uintptr_t reach = 0;  // the furthest end of its storage and of those before it
  };

  static uintptr_t Start(const Write& write) { return BytesOf(write.storage).begin; }

  c10::SmallVector<Write, 2> writes_;
};

// Some kernels ask for a mutable pointer to an input that they only read, which makes a
// copy-on-write storage copy itself. That would detach the handle from its memory, and race with
// other readers. So each call reads such memory through storages of its own.
class Loans {
 public:
  bool empty() const { return loans_.empty(); }

  void Lend(at::Tensor& input) {
    Loan& loan = loans_[input.storage().unsafeGetStorageImpl()];
    if (!loan.lent) {
      loan = {input.storage(), ShareCopyOnWrite(input.storage())};
      originals_[loan.lent.unsafeGetStorageImpl()] = &loan.original;
    }
    input = OnStorage(input, loan.lent);
  }

  // Makes a result that aliases a lent storage alias the original. If only Gangway has that, the
  // result gets a storage of its own, so that a PyTorch user who writes it changes no other tensor.
  void Return(at::Tensor& result) const {
    const auto found = originals_.find(result.storage().unsafeGetStorageImpl());
    if (found == originals_.end()) return;
    const c10::Storage& original = *found->second;
    result = OnStorage(result, IsPrivateReadOnly(original) ? ShareCopyOnWrite(original) : original);
  }

 private:
  struct Loan {
    c10::Storage original;
    c10::Storage lent;
  };

  std::map<const c10::StorageImpl*, Loan> loans_;                     // by the original
  std::map<const c10::StorageImpl*, const c10::Storage*> originals_;  // by what was lent
};

// Gives this thread's warnings to a call's sink while it lives.
class WarningScope final : c10::WarningHandler {
 public:
  explicit WarningScope(gw_error& sink) : sink_(sink) {}

 private:
  void process(const c10::Warning& warning) override { sink_.set(&sink_, warning.msg().c_str()); }

  gw_error& sink_;
  const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// Whether a pure op's argument could need a loan: a quick test for the common call.
bool MayBeCopyOnWrite(const c10::IValue& value) {
  if (!value.isTensor()) return true;
  return value.toTensor().has_storage() && IsCopyOnWrite(value.toTensor().storage());
}

bool HasLazyTensor(const c10::IValue& value) {
  if (value.isTensorList()) return std::ranges::any_of(value.toListRef(), HasLazyTensor);
  return value.isTensor() && (value.toTensor().is_conj() || value.toTensor().is_neg());
}

// Sets `began` as it calls the kernel.
void Invoke(const gw_op& op, const Arguments& arguments, c10::Stack& stack, bool& began) {
  const bool writing = (op.flags & GW_OP_WRITES) != 0;
  const bool view = (op.flags & GW_OP_VIEW) != 0;
  Writes writes;
  for (size_t i = 0; writing && i < stack.size(); ++i) {
    if (!IsWritten(op.parameters[i], arguments)) continue;
    ForEachDense(stack[i], [&](const at::Tensor& tensor) { writes.Add(tensor); });
  }
  writes.Sort();
  Loans loans;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (op.parameters[i].kind != Kind::kTensor || arguments[i] == nullptr) continue;
    if (writing ? IsWritten(op.parameters[i], arguments) : !MayBeCopyOnWrite(stack[i])) continue;
    ForEachDense(stack[i], [&](at::Tensor& input) {
      // A view touches no elements, and must keep a user's own storage.
      const bool lend = view ? IsReadOnly(input.storage())
                             : !writes.Join(input) && IsCopyOnWrite(input.storage());
      if (lend) loans.Lend(input);
    });
  }

  try {
    began = true;
    op.handle.callBoxed(stack);
  } catch (...) {
    writes.UndoFailedResizes();
    throw;
  }

  if (loans.empty()) return;
  for (c10::IValue& result : stack) {
    ForEachDense(result, [&](at::Tensor& tensor) { loans.Return(tensor); });
  }
}

bool Has(const gw_call& call, size_t field) { return call.struct_size > field; }

[[gnu::noinline]] void ExecuteBoxed(const Gpus& gpus, const gw_call& call, gw_result_sink* sink) {
  const gw_op& op = *call.op;
  bool began = false;
  const auto on_exit = c10::make_scope_exit([&] {
    if (!began && Has(call, offsetof(gw_call, wrote_nothing)) && call.wrote_nothing != nullptr)
      *call.wrote_nothing = 1;
  });
  if (!op.IsStillDefined()) {
    Fail(GW_FAILED_PRECONDITION, "it has been removed, or given another schema, since this runtime",
         " first ran it. Use a new runtime, or a new name.");
  }
  const Arguments arguments = Bind(call);
  const ThreadStateScope with_state(call.thread_state);
  const OwnCalls own_calls;
  const Gpus::Scope on_stream(gpus, ToTorch(call.device), call.stream);
  c10::Stack stack;
  PushArguments(gpus, call, arguments, stack);

  // No argument needs autograd, so its kernels would only cost time. Version counters still count.
  // But below autograd a composite op gets a copy of a lazy tensor, and cannot return an alias.
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(std::ranges::any_of(stack, HasLazyTensor)
                                                              ? c10::DispatchKeySet()
                                                              : c10::autograd_dispatch_keyset);
  if (op.guard.before != nullptr) op.guard.before(op.schema, stack);
  Invoke(op, arguments, stack, began);
  if (op.guard.after != nullptr) op.guard.after(stack.front().toTensor());
  DeliverResults(op, stack, sink);
}

}  // namespace

void Execute(const Gpus& gpus, const gw_call& call, gw_result_sink* sink) {
  std::optional<WarningScope> warnings;
  if (Has(call, offsetof(gw_call, warnings)) && call.warnings != nullptr)
    warnings.emplace(*call.warnings);
  const UnboxedCall* unboxed = call.op->unboxed.get();
  if (unboxed == nullptr || !unboxed->Try(call, sink)) ExecuteBoxed(gpus, call, sink);
}

}  // namespace gangway::pytorch
