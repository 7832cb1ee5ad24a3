// Runs an op, after making its tensors look to PyTorch as they would in a plain PyTorch program.
#include <c10/core/impl/LocalDispatchKeySet.h>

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

namespace gangway::pytorch {
namespace {

// Calls `visit` on each dense tensor in an argument or a result. It may replace the tensor.
template <typename Visit>
void ForEachDense(c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (OpaqueKind(value.toTensor()) == nullptr) visit(value.toTensor());
  } else if (value.isList() && (value.isTensorList() || value.isOptionalTensorList())) {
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

  bool operator==(const Bytes&) const = default;
  bool Overlap(Bytes other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

Bytes BytesOf(const c10::Storage& storage) {
  const auto begin = reinterpret_cast<uintptr_t>(DataOf(storage).get());
  return {begin, begin + storage.nbytes()};
}

Bytes BytesOf(const at::Tensor& tensor) {
  const uintptr_t begin =
      BytesOf(tensor.storage()).begin + tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + Extent(tensor)};
}

// Whether the two take turns in memory, as a matrix's columns do, and so have no byte in common.
bool AreInterleaved(const at::Tensor& a, const at::Tensor& b) {
  // How far into each period its elements reach, counting from where its first one lies.
  const auto width = [](const at::Tensor& tensor, size_t period) {
    size_t bytes = tensor.itemsize();
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const size_t step = tensor.stride(dim) * tensor.itemsize();
      if (step % period != 0) bytes += (tensor.size(dim) - 1) * step;
    }
    return bytes;
  };
  const auto has_period = [&](const at::Tensor& tensor) {
    return std::ranges::any_of(tensor.strides(), [&](int64_t stride) {
      const size_t period = stride * tensor.itemsize();
      if (period == 0) return false;
      const size_t gap = (BytesOf(b).begin + period - BytesOf(a).begin % period) % period;
      return width(a, period) <= gap && width(b, period) <= period - gap;
    });
  };
  return has_period(a) || has_period(b);
}

// The dense tensors that a call writes.
class Writes {
 public:
  void Add(const at::Tensor& tensor) { writes_.emplace_back(tensor); }
  void AddOpaque() { all_dense_ = false; }
  bool all_dense() const { return all_dense_; }
  // Call it after the last Add.
  void Sort() {
    if (writes_.size() > 1) SortSeveral();
  }

  // A quick test of whether Join has anything to do.
  bool MayOverlap(const c10::Storage& storage) const {
    if (writes_.empty()) return false;
    const Bytes written = {writes_.front().bytes.begin, writes_.back().reach};
    return storage.is_alias_of(writes_.front().storage) || written.Overlap(BytesOf(storage));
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
      const Bytes storage = write.bytes;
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
      if (read.Overlap(BytesOf(write.tensor)) && !AreInterleaved(input, write.tensor)) {
        Fail(GW_INVALID_ARGUMENT, "the input ", Describe(input), " partly overlaps the written ",
             Describe(write.tensor), ". Clone the input first.");
      }
    }
    return false;
  }

  void Count() const {
    for (const Write& write : writes_) write.tensor.unsafeGetTensorImpl()->bump_version();
  }

  // See GW_OUTCOME_KEPT_LAYOUTS.
  bool KeptLayouts() const { return all_dense_ && std::ranges::all_of(writes_, &Write::Unchanged); }

  // PyTorch changes a shape before it grows the storage, so a resize that fails would leave a
  // tensor that reaches past its memory.
  [[gnu::noinline]] void UndoFailedResizes() const {
    for (const Write& write : writes_) {
      if (FitsStorage(write.tensor)) continue;
      c10::TensorImpl* impl = write.tensor.unsafeGetTensorImpl();
      impl->set_storage_keep_dtype(write.storage);
      at::DimVector shape;
      at::DimVector strides;
      for (const auto [size, stride] : write.dims) {
        shape.push_back(size);
        strides.push_back(stride);
      }
      impl->set_sizes_and_strides(shape, strides, write.offset);
    }
  }

 private:
  // A tensor, and what it was before the call.
  struct Write {
    explicit Write(const at::Tensor& tensor)
        : tensor(tensor),
          storage(tensor.unsafeGetTensorImpl()->unsafe_storage()),
          bytes(BytesOf(storage)),
          offset(tensor.storage_offset()),
          dtype(tensor.dtype()),
          keys(tensor.key_set()) {
      const c10::IntArrayRef sizes = tensor.sizes();
      const c10::IntArrayRef strides = tensor.strides();
      dims.resize_for_overwrite(sizes.size());
      for (size_t i = 0; i < sizes.size(); ++i) dims[i] = {sizes[i], strides[i]};
    }

    bool Unchanged() const {
      const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      if (impl.key_set() != keys || impl.autograd_meta() != nullptr || impl.dtype() != dtype ||
          !impl.unsafe_storage().is_alias_of(storage) || BytesOf(storage) != bytes ||
          impl.storage_offset() != offset || impl.sizes().size() != dims.size()) {
        return false;
      }
      const c10::IntArrayRef sizes = impl.sizes();
      const c10::IntArrayRef strides = impl.strides();
      for (size_t i = 0; i < sizes.size(); ++i) {
        if (sizes[i] != dims[i].size || strides[i] != dims[i].stride) return false;
      }
      return true;
    }

    struct Dimension {
      int64_t size;
      int64_t stride;
    };

    at::Tensor tensor;
    c10::Storage storage;
    Bytes bytes;
    c10::SmallVector<Dimension, 5> dims;
    int64_t offset;
    caffe2::TypeMeta dtype;
    c10::DispatchKeySet keys;
    uintptr_t reach = bytes.end;  // the furthest end of its storage and of those before it
  };

  [[gnu::noinline]] void SortSeveral() {
    std::ranges::sort(writes_, {}, Start);
    uintptr_t reach = 0;
    for (Write& write : writes_) write.reach = reach = std::max(reach, write.bytes.end);
  }

  static uintptr_t Start(const Write& write) { return write.bytes.begin; }

  c10::SmallVector<Write, 2> writes_;
  bool all_dense_ = true;
};

// Some kernels ask for a mutable pointer to an input that they only read, which makes a
// copy-on-write storage copy itself. That would detach the handle from its memory, and race with
// other readers. So each call reads such memory through storages of its own.
class Loans {
 public:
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
  [[gnu::noinline]] void Return(c10::Stack& results) const {
    const auto give_back = [&](at::Tensor& result) {
      const auto found = originals_.find(result.storage().unsafeGetStorageImpl());
      if (found == originals_.end()) return;
      const c10::Storage& original = *found->second;
      result =
          OnStorage(result, IsPrivateReadOnly(original) ? ShareCopyOnWrite(original) : original);
    };
    for (c10::IValue& result : results) ForEachDense(result, give_back);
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

// Calls `visit(const at::Tensor&)` on each tensor of an argument.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor()) visit(item.toTensor());
  }
}

// Gives the inputs in `argument` the storages that they need. See Writes::Join and Loans.
[[gnu::noinline]] void AssignStorages(const gw_op& op, c10::IValue& argument, const Writes& writes,
                                      std::optional<Loans>& loans) {
  ForEachDense(argument, [&](at::Tensor& input) {
    // A view touches no elements, and must keep a user's own storage.
    const bool lend = (op.flags & GW_OP_VIEW) != 0
                          ? IsReadOnly(input.storage())
                          : !writes.Join(input) && IsCopyOnWrite(input.storage());
    if (!lend) return;
    if (!loans) loans.emplace();
    loans->Lend(input);
  });
}

void ShareVersion(const c10::VariableVersion& version, const c10::Stack& results) {
  for (const c10::IValue& result : results) {
    ForEachTensor(result, [&](const at::Tensor& view) {
      if (!view.is_inference()) view.unsafeGetTensorImpl()->set_version_counter(version);
    });
  }
}

// Gives each input that needs one another storage. Returns whether any tensor is lazy.
bool PrepareInputs(const gw_op& op, const Arguments& arguments, c10::Stack& stack,
                   const Writes& writes, std::optional<Loans>& loans) {
  bool has_lazy = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].kind != Kind::kTensor || arguments[i] == nullptr) continue;
    bool needs_storage = false;
    ForEachTensor(stack[i], [&](const at::Tensor& tensor) {
      has_lazy |= tensor.is_conj() || tensor.is_neg();
      const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
      needs_storage |= storage && (IsCopyOnWrite(storage) || writes.MayOverlap(storage));
    });
    if (needs_storage && !IsWritten(op.parameters[i], arguments))
      AssignStorages(op, stack[i], writes, loans);
  }
  return has_lazy;
}

[[gnu::noinline]] void Dispatch(const gw_op& op, c10::Stack& stack) { op.handle.callBoxed(stack); }

void Invoke(const gw_call& call, const Arguments& arguments, bool all_ordinary, c10::Stack& stack,
            uint32_t& outcome) {
  const gw_op& op = *call.op;
  Writes writes;
  for (const size_t i : op.may_be_written) {
    if (!IsWritten(op.parameters[i], arguments)) continue;
    ForEachTensor(stack[i], [&](const at::Tensor& tensor) {
      OpaqueKind(tensor) == nullptr ? writes.Add(tensor) : writes.AddOpaque();
    });
  }
  writes.Sort();
  std::optional<Loans> loans;
  const bool has_lazy = (!all_ordinary || !op.may_be_written.empty()) &&
                        PrepareInputs(op, arguments, stack, writes, loans);

  const Versioning versioning =
      all_ordinary && writes.all_dense() ? op.versioning : Versioning::kLeftToPyTorch;
  std::optional<c10::VariableVersion> base_version;
  if (versioning == Versioning::kShareWithSelf)
    base_version = stack[0].toTensor().unsafeGetTensorImpl()->version_counter();
  // No argument needs autograd, so its kernels would only cost time. But below autograd a composite
  // op gets a copy of a lazy tensor, and cannot return an alias.
  c10::DispatchKeySet skipped = has_lazy ? c10::DispatchKeySet() : c10::autograd_dispatch_keyset;
  if (versioning != Versioning::kLeftToPyTorch)
    skipped = c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ExcludeDispatchKeyGuard below(
      HasFlag(call, GW_CALL_INTERCEPTS) ? skipped : skipped | kOwnKeys);
  if (op.guard.before != nullptr) {
    const OwnCalls own_calls;
    op.guard.before(op.schema, stack);
  }
  outcome = 0;
  try {
    Dispatch(op, stack);
  } catch (...) {
    writes.UndoFailedResizes();
    throw;
  }
  if (op.guard.after != nullptr) {
    const OwnCalls own_calls;
    op.guard.after(stack.front().toTensor());
  }
  if (versioning == Versioning::kCountWrites) writes.Count();
  if (writes.KeptLayouts()) outcome = GW_OUTCOME_KEPT_LAYOUTS;
  if (base_version) ShareVersion(*base_version, stack);
  if (loans) loans->Return(stack);
}

}  // namespace

[[gnu::flatten]] void Execute(const Gpus& gpus, const gw_call& call, gw_result_sink* sink) {
  const gw_op& op = *call.op;
  const bool is_recent = call.struct_size > offsetof(gw_call, outcome);
  uint32_t ignored = 0;
  uint32_t& outcome = is_recent && call.outcome != nullptr ? *call.outcome : ignored;
  outcome = GW_OUTCOME_WROTE_NOTHING;
  if (!op.IsStillDefined()) {
    Fail(GW_FAILED_PRECONDITION, "it has been removed, or given another schema, since this runtime",
         " first ran it. Use a new runtime, or a new name.");
  }
  std::optional<WarningScope> warnings;
  if (is_recent && call.warnings != nullptr) warnings.emplace(*call.warnings);
  const Arguments arguments = Bind(call);
  const ThreadStateScope with_state(call.thread_state);
  const Gpus::Scope on_stream(gpus, ToTorch(call.device), call.stream);
  c10::Stack stack;
  const bool all_ordinary = PushArguments(gpus, call, arguments, stack);
  Invoke(call, arguments, all_ordinary, stack, outcome);
  DeliverResults(op, HasFlag(call, GW_CALL_TAKES_ARGUMENTS_BACK) ? &arguments : nullptr, stack,
                 sink);
}

}  // namespace gangway::pytorch
