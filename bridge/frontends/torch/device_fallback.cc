#include "device_fallback.h"

#include <ATen/core/class_type.h>
#include <ATen/core/function.h>
#include <c10/core/CPUAllocator.h>

#include <shared_mutex>

#include "bridge/plugins/torch/op.h"
#include "bridge/plugins/torch/own_calls.h"
#include "bridge/plugins/torch/storage.h"
#include "bridge/plugins/torch/tensor_facts.h"
#include "device.h"

namespace gangway::pytorch {
namespace {

// What is true of a tensor's values, and is not in its memory.
constexpr c10::DispatchKeySet kLazyKeys = c10::DispatchKeySet(
    {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});

std::shared_mutex mirror_mutex;
thread_local bool has_mirror_lock = false;

at::Tensor LaidOutLike(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey backend) {
  const c10::TensorImpl& like = *tensor.unsafeGetTensorImpl();
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend) | (like.key_set() & kLazyKeys),
      like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  return made;
}

bool MayHaveTensors(const c10::IValue& value) {
  if (!value.isList()) return false;
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  return !items.empty() && (items[0].isTensor() || items[0].isNone() || items[0].isList());
}

// The first defined one for which `test(const at::Tensor&)` holds, through lists, or else null.
const at::Tensor* FindTensor(c10::ArrayRef<c10::IValue> values, const auto& test) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined() && test(value.toTensor()))
      return &value.toTensor();
    if (!MayHaveTensors(value)) continue;
    if (const at::Tensor* found = FindTensor(value.toListRef(), test)) return found;
  }
  return nullptr;
}

// Replaces each defined tensor with `replace(tensor)`. A list may be the caller's own, so is
// copied.
void ReplaceTensors(c10::IValue& value, const auto& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (MayHaveTensors(value)) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.extract(i);
      ReplaceTensors(item, replace);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

// As on a GPU, an op may take numbers, indices and lengths from the host, and no other tensor.
void CheckSameDevice(const gw_op& op, size_t parameter, const at::Tensor& tensor, bool written,
                     c10::Device device) {
  const bool may_be_on_host = !written && (tensor.dim() == 0 || !op.is_aten ||
                                           c10::isIntegralType(tensor.scalar_type(), true) ||
                                           op.parameters[parameter].host_use == HostUse::kAlways);
  TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
              "Expected all tensors to be on the same device, but ", op.schema.name(), " has ",
              op.parameters[parameter].schema->name(), " on ", tensor.device(), " and another on ",
              device);
}

// A collective's schema does not say what it writes, and its work may outlast its call.
enum class Collective : uint8_t { kNo, kAmongAll, kPointToPoint };

Collective KindOfCollective(const gw_op& op) {
  const std::string& name = op.schema.name();
  if (op.is_aten || !name.starts_with("c10d::")) return Collective::kNo;
  // Two ranks that each begin one of these before they wait would wait for each other.
  return name == "c10d::send" || name.starts_with("c10d::recv") ? Collective::kPointToPoint
                                                                : Collective::kAmongAll;
}

void AwaitWork(c10::ArrayRef<c10::IValue> results) {
  for (const c10::IValue& each : results) {
    if (each.isObject()) each.toObjectRef().type()->getMethod("wait")({each});
  }
}

}  // namespace

class HostViews::ViewStorage final : public c10::StorageImpl {
 public:
  ViewStorage(const c10::Storage& device, Block& block)
      : StorageImpl({}, static_cast<int64_t>(device.nbytes()), {DataOf(device).get(), c10::kCPU},
                    c10::GetCPUAllocator(), device.resizable()),
        device(device),
        block(c10::intrusive_ptr<Block>::reclaim_copy(&block)) {}
  ~ViewStorage() override {
    if (!holds) return;
    --block->holds;
    --Block::all_holds;
  }

  // Null for any other storage.
  static ViewStorage* Of(const at::Tensor& tensor) {
    c10::StorageImpl* storage =
        tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    return typeid(*storage) == typeid(ViewStorage) ? static_cast<ViewStorage*>(storage) : nullptr;
  }

  const c10::Storage device;
  const c10::intrusive_ptr<Block> block;
  bool holds = false;
};

at::Tensor WithOwnStorage(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!tensor.is_privateuseone() || Block::IsIn(storage)) return tensor;
  return LaidOutLike(tensor, Block::FindByAddress(storage), c10::DispatchKey::PrivateUse1);
}

HostViews::Entry* HostViews::Find(const c10::StorageImpl* device) {
  constexpr size_t kMostToScan = 8;
  if (entries_.size() <= kMostToScan) {
    auto* found = std::ranges::find(entries_, device, &Entry::device);
    return found != entries_.end() ? found : nullptr;
  }
  if (!positions_) positions_.emplace();
  for (size_t i = positions_->size(); i < entries_.size(); ++i)
    positions_->emplace(entries_[i].device, i);
  const auto found = positions_->find(device);
  return found != positions_->end() ? &entries_[found->second] : nullptr;
}

at::Tensor HostViews::Of(const at::Tensor& tensor, bool written) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  TORCH_CHECK(tensor._is_zerotensor() || FitsStorage(tensor), Describe(tensor),
              " lies outside its storage of ", storage.nbytes(),
              " bytes, which was shrunk or freed");
  Entry* entry = Find(storage.unsafeGetStorageImpl());
  if (entry == nullptr || (written && !entry->written)) Block::Of(storage).ToHost(written, op_);
  if (entry == nullptr) {
    c10::intrusive_ptr<c10::StorageImpl> on_host =
        c10::make_intrusive<ViewStorage>(storage, Block::Of(storage));
    entry = &entries_.emplace_back(
        Entry{storage.unsafeGetStorageImpl(), tensor.unsafeGetTensorImpl(),
              LaidOutLike(tensor, std::move(on_host), c10::DispatchKey::CPU)});
  }
  entry->written |= written;
  at::Tensor view = entry->first == tensor.unsafeGetTensorImpl()
                        ? entry->view
                        : LaidOutLike(tensor, entry->view.storage(), c10::DispatchKey::CPU);
  if (written) written_.emplace_back(tensor, view);
  return view;
}

void HostViews::FollowWrites() {
  for (const auto& [tensor, view] : written_) {
    ViewStorage* own = ViewStorage::Of(view);
    if (own != nullptr && own->data() != DataOf(own->device).get()) {
      // A resize has given it new memory, which the device's storage takes over.
      const c10::DataPtr& grown = own->_mutable_data_ptr_no_checks();
      const auto size = static_cast<int64_t>(own->nbytes());
      c10::Storage bytes({}, size, own->set_data_ptr({grown.get(), c10::kCPU}));
      own->device.set_data_ptr_noswap(MoveToDevice(std::move(bytes), index_));
      own->device.set_nbytes(size);
    }
    const at::Tensor moved = own == nullptr ? ToDevice(view) : at::Tensor();
    const c10::TensorImpl& now = *(own == nullptr ? moved : view).unsafeGetTensorImpl();
    const c10::Storage& storage = own == nullptr ? now.unsafe_storage() : own->device;
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!impl.unsafe_storage().is_alias_of(storage)) impl.set_storage_keep_dtype(storage);
    if (impl.sizes() != now.sizes() || impl.strides() != now.strides() ||
        impl.storage_offset() != now.storage_offset()) {
      impl.set_sizes_and_strides(now.sizes(), now.strides(), now.storage_offset());
    }
    // The host's kernels for lists count their writes themselves.
    if (!impl.is_inference() && (view.is_inference() || view._version() != 0)) impl.bump_version();
    if (impl.is_conj() != now.is_conj()) impl._set_conj(now.is_conj());
    if (impl.is_neg() != now.is_neg()) impl._set_neg(now.is_neg());
  }
}

at::Tensor HostViews::ToDevice(const at::Tensor& result) const {
  const c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
  const c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  if (!result.is_cpu()) return result;
  TORCH_CHECK_NOT_IMPLEMENTED(
      impl.layout() == c10::kStrided && !impl.is_quantized() && !impl.is_nested(), "a ",
      OpaqueKind(result), " cannot be on ", registered_device.table->name,
      ". Make it on the host, from tensors that cpu() has moved there.");
  if (const ViewStorage* own = ViewStorage::Of(result))
    return LaidOutLike(result, own->device, key);
  const c10::Storage& storage = impl.unsafe_storage();
  if (result._is_zerotensor()) return LaidOutLike(result, DeviceStorage(0, index_), key);
  if (result.use_count() > 1 || storage.use_count() > 1 || IsCopyOnWrite(storage))
    return ToDevice(result.clone());
  return LaidOutLike(result, DeviceStorage(MoveToDevice(storage, index_), storage.nbytes()), key);
}

void HostViews::HoldWhileInUse() {
  for (const Entry& entry : entries_) {
    ViewStorage& own = *ViewStorage::Of(entry.view);
    own.holds = true;
    ++own.block->holds;
    ++Block::all_holds;
  }
}

void HostViews::TurnIntoOriginals() {
  for (const auto& [tensor, view] : written_)
    view.unsafeGetTensorImpl()->shallow_copy_from(tensor.getIntrusivePtr());
}

MirrorLock::MirrorLock(bool writes_part) {
  if (registered_device.table->shares_memory == 0) Lock(writes_part);
}

MirrorLock::MirrorLock(const gw_op& op, c10::ArrayRef<c10::IValue> arguments) {
  // Any other op may wait for another thread.
  if (registered_device.table->shares_memory != 0 || !op.is_aten) return;
  bool writes_part = false;
  for (size_t i = 0; i < arguments.size(); ++i)
    writes_part |= op.parameters[i].written && FindTensor(arguments[i], IsPart) != nullptr;
  Lock(writes_part);
}

void MirrorLock::Lock(bool writes_part) {
  if (std::exchange(has_mirror_lock, true)) return;
  writes_part ? mirror_mutex.lock() : mirror_mutex.lock_shared();
  held_ = writes_part ? Held::kAlone : Held::kShared;
}

MirrorLock::~MirrorLock() {
  if (held_ == Held::kNot) return;
  held_ == Held::kAlone ? mirror_mutex.unlock() : mirror_mutex.unlock_shared();
  has_mirror_lock = false;
}

bool MirrorLock::IsPart(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.has_storage() &&
         tensor.nbytes() < tensor.storage().nbytes();
}

c10::Device DeviceOfCall(c10::ArrayRef<c10::IValue> arguments) {
  const auto on_device = [](const at::Tensor& each) { return each.is_privateuseone(); };
  if (const at::Tensor* first = FindTensor(arguments, on_device)) return first->device();
  for (const c10::IValue& each : arguments) {
    if (each.isDevice() && each.toDevice().is_privateuseone()) return Resolved(each.toDevice());
  }
  return Resolved(c10::kPrivateUse1);
}

bool MayGoToKernel(const gw_op& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto is_held = [&](const at::Tensor& tensor) {
      if (tensor.device() == device)
        return Block::all_holds != 0 && Block::Of(tensor.storage()).holds != 0;
      CheckSameDevice(op, i, tensor, op.parameters[i].written, device);
      return false;
    };
    if (FindTensor(arguments[i], is_held) != nullptr) return false;
  }
  return true;
}

void RunOnHost(const c10::OperatorHandle& op, const Interception::Op& known, c10::Device device,
               c10::Stack& stack) {
  const gw_op& digest = *known.digest;
  TORCH_CHECK(digest.IsStillDefined(), op.operator_name(), " has been given another schema");
  const size_t first = stack.size() - digest.parameters.size();
  c10::SmallVector<c10::IValue, 2> returned;
  for (const std::optional<size_t> argument : digest.returned) {
    if (argument) returned.push_back(stack[first + *argument]);
  }

  const Collective collective = KindOfCollective(digest);
  // An entry knows its tensor by address, so those have to outlive the views.
  c10::SmallVector<c10::IValue, 4> given;
  HostViews views(device.index(), known.bound);
  for (size_t i = 0; i < digest.parameters.size(); ++i) {
    const Parameter& parameter = digest.parameters[i];
    c10::IValue& argument = stack[first + i];
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
      argument = c10::Device(c10::kCPU);
    } else if (argument.isGenerator()) {
      argument = OnHost(argument.toGenerator());
    } else if (argument.isTensor() || MayHaveTensors(argument)) {
      const bool written = collective != Collective::kNo ||
                           (parameter.written && (!parameter.written_if ||
                                                  stack[first + *parameter.written_if].toBool()));
      given.push_back(argument);
      ReplaceTensors(argument, [&](const at::Tensor& tensor) {
        if (tensor.device() == device) return views.Of(tensor, written);
        CheckSameDevice(digest, i, tensor, written, device);
        return tensor;
      });
    }
  }

  const OwnCalls own_calls;
  if (known.guard.before != nullptr)
    known.guard.before(digest.schema, {stack.begin() + static_cast<ptrdiff_t>(first), stack.end()});
  const AllocateFor results_too(device.index());
  if (collective == Collective::kPointToPoint) views.HoldWhileInUse();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (known.guard.after != nullptr) known.guard.after(stack.back().toTensor());
  if (collective == Collective::kAmongAll)
    AwaitWork(torch::jit::last(stack, digest.returned.size()));
  views.FollowWrites();
  c10::IValue* next_returned = returned.begin();
  for (size_t i = 0; i < digest.returned.size(); ++i) {
    c10::IValue& result = stack[first + i];
    if (digest.returned[i]) {
      result = std::move(*next_returned++);
    } else if (result.isTensorList()) {
      // Its tensors are the list's alone, so they need no copy.
      c10::impl::GenericList list = std::move(result).toList();
      c10::impl::GenericList moved(list.elementType());
      for (size_t item = 0; item < list.size(); ++item) {
        c10::IValue each = list.use_count() == 1 ? list.extract(item) : list.get(item);
        moved.push_back(each.toTensor().defined() ? views.ToDevice(each.toTensor())
                                                  : each.toTensor());
      }
      result = moved;
    } else {
      ReplaceTensors(result, [&](const at::Tensor& tensor) { return views.ToDevice(tensor); });
    }
  }
  if (collective == Collective::kAmongAll) views.TurnIntoOriginals();
}

}  // namespace gangway::pytorch
