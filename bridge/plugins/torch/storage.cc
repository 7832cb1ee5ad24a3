#include "storage.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COW.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "error.h"
#include "tensors.h"

namespace gangway::pytorch {

class CopyAllocator;

// A counted reference to memory: the context of a storage's DataPtr and of each pin on it. PyTorch
// has c10::RefcountedDeleterContext for this, but applying it copies a copy-on-write storage.
struct Allocation {
  std::atomic<int64_t> references = 1;
  gw_owner owner = {};
  // For read-only memory.
  CopyAllocator* copier = nullptr;
  decltype(gw_memory::before_copy) before_copy = nullptr;
};

// Makes the private copy of one read-only allocation when that is written. PyTorch passes a
// storage's allocator on to others, so one is never destroyed, but serves another allocation.
class CopyAllocator final : public c10::Allocator {
 public:
  // `context` is that of the DataPtr.
  static void Assign(Allocation& allocation, const void* data, void* context, c10::Device device);
  void Retire();

  c10::DataPtr allocate(size_t size) override {
    const c10::DeviceGuard on_device(device_);
    return c10::GetAllocator(device_.type())->allocate(size);
  }
  void copy_data(void* to, const void* from, size_t size) const override;
  bool is_simple_data_ptr(const c10::DataPtr& data) const override;

 private:
  struct Retired {
    static Retired& Get() {
      static auto* const kInstance = new Retired;
      return *kInstance;
    }

    std::mutex mutex;
    std::map<c10::DeviceIndex, std::vector<CopyAllocator*>> by_device;  // the host is -1
  };

  explicit CopyAllocator(c10::Device device) : device_(device) {}

  void AskPermission() const;

  const c10::Device device_;
  std::atomic<const void*> data_ = nullptr;
  const Allocation* allocation_ = nullptr;
  void* context_ = nullptr;
};

namespace {

void Unreference(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  if (allocation->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  const gw_owner owner = allocation->owner;
  if (allocation->copier != nullptr) allocation->copier->Retire();
  delete allocation;
  if (owner.drop != nullptr) owner.drop(owner.context);
}

#if GW_TORCH_HAS_WRITE_HOOK

void UnreferenceReadOnly(void* context) { Unreference(context); }
constexpr c10::DeleterFnPtr kReadOnlyDeleter = &UnreferenceReadOnly;

void* ReadOnlyContext(Allocation* allocation) { return allocation; }
void AddReadOnlyReference(void* context) { ++static_cast<Allocation*>(context)->references; }

void Protect(c10::StorageImpl& storage) {
  storage.set_materializer([](c10::StorageImpl* written) {
    const void* shared = written->_mutable_data_ptr_no_checks().get();
    written->set_data_ptr_noswap(written->allocator()->clone(shared, written->nbytes()));
  });
}

#else

using c10::impl::cow::COWDeleterContext;
constexpr c10::DeleterFnPtr kReadOnlyDeleter = &c10::impl::cow::cow_deleter;

void* ReadOnlyContext(Allocation* allocation) {
  return new COWDeleterContext({allocation, &Unreference});
}
void AddReadOnlyReference(void* context) {
  static_cast<COWDeleterContext*>(context)->increment_refcount();
}

void Protect(c10::StorageImpl& /*storage*/) {}

#endif

// Another reference to a DataPtr whose deleter is Unreference or kReadOnlyDeleter.
c10::DataPtr Share(const c10::DataPtr& data) {
  if (data.get_deleter() == kReadOnlyDeleter) {
    AddReadOnlyReference(data.get_context());
  } else {
    static_cast<Allocation*>(data.get_context())->references.fetch_add(1);
  }
  return {data.get(), data.get_context(), data.get_deleter(), data.device()};
}

c10::DataPtr ReadOnlyData(Allocation* allocation, void* data, c10::Device device) {
  c10::DataPtr pointer(data, ReadOnlyContext(allocation), kReadOnlyDeleter, device);
  CopyAllocator::Assign(*allocation, data, pointer.get_context(), device);
  return pointer;
}

// Holds a second reference to its first memory for as long as it lives. Copy-on-write memory then
// never has a last reference, which PyTorch would write in place. And GPU memory outlasts the
// queued copy that moves the storage elsewhere.
class AnchoredStorage final : public c10::StorageImpl {
 public:
  AnchoredStorage(c10::DataPtr data, size_t size, c10::Allocator* allocator)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(size), Share(data), allocator,
                    /*resizable=*/true),
        anchor_(std::move(data)) {
    if (anchor_.get_deleter() == kReadOnlyDeleter) Protect(*this);
  }

  void release_resources() override {
    StorageImpl::release_resources();
    anchor_.clear();
  }

  bool IsAt(const c10::DataPtr& data) const { return data.get_context() == anchor_.get_context(); }

  std::atomic<bool> held_by_user = false;

 private:
  c10::DataPtr anchor_;
};

c10::Storage Anchor(c10::DataPtr data, size_t size, c10::Allocator* allocator) {
  return c10::intrusive_ptr<c10::StorageImpl>(
      c10::make_intrusive<AnchoredStorage>(std::move(data), size, allocator));
}

// A reference to the bytes of a copy-on-write storage, with kReadOnlyDeleter, and its copier.
std::pair<c10::DataPtr, c10::Allocator*> ShareReadOnly(const c10::Storage& storage) {
  const c10::DataPtr& data = DataOf(storage);
  if (IsReadOnly(storage)) return {Share(data), storage.allocator()};
  // It is a user's lazy clone, whose bytes stay as they are while there is another.
  c10::intrusive_ptr<c10::StorageImpl> clone =
      c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
  TORCH_CHECK(clone && clone->_mutable_data_ptr_no_checks().get() == data.get(),
              "cannot share this copy-on-write tensor. Use its clone().");
  auto* allocation = new Allocation{.owner = {clone.release(), [](void* held) {
                                                c10::intrusive_ptr<c10::StorageImpl>::reclaim(
                                                    static_cast<c10::StorageImpl*>(held));
                                              }}};
  c10::DataPtr shared = ReadOnlyData(allocation, data.get(), data.device());
  return {std::move(shared), allocation->copier};
}

// A reference to the bytes of any other storage.
c10::DataPtr ShareWritable(const c10::Storage& storage) {
  c10::DataPtr& data = DataOf(storage);
  if (data.get_deleter() != &Unreference) {
    if (data.device().is_cuda()) return PinOnGpu(storage);
    if (std::optional<c10::DataPtr> pin = PinOnHost(storage)) return *std::move(pin);
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (data.get_deleter() != &Unreference) {
    // Only the context changes. Threads that read the tensor see the same address throughout.
    auto* allocation = new Allocation;
    if (data.get_context() != nullptr) {
      allocation->owner.drop = data.get_deleter();
      allocation->owner.context = data.release_context();
    }
    data = c10::DataPtr(data.get(), allocation, &Unreference, data.device());
  }
  return Share(data);
}

}  // namespace

void CopyAllocator::Assign(Allocation& allocation, const void* data, void* context,
                           c10::Device device) {
  Retired& retired = Retired::Get();
  const std::scoped_lock lock(retired.mutex);
  std::vector<CopyAllocator*>& spare = retired.by_device[device.index()];
  if (spare.empty()) spare.push_back(new CopyAllocator(device));
  CopyAllocator& copier = *(allocation.copier = spare.back());
  spare.pop_back();
  copier.allocation_ = &allocation;
  copier.context_ = context;
  copier.data_ = data;
}

void CopyAllocator::Retire() {
  data_ = nullptr;
  Retired& retired = Retired::Get();
  const std::scoped_lock lock(retired.mutex);
  retired.by_device[device_.index()].push_back(this);
}

void CopyAllocator::AskPermission() const {
  struct Refusal : gw_error {
    std::string message;
  } refusal{
      {[](gw_error* self, const char* text) { static_cast<Refusal*>(self)->message = text; }}};
  if (allocation_->before_copy == nullptr) return;
  const gw_code code = allocation_->before_copy(allocation_->owner.context, &refusal);
  if (code == GW_OK) return;
  // Without a hook, PyTorch has given up the storage's reference by now.
  if (!GW_TORCH_HAS_WRITE_HOOK) AddReadOnlyReference(context_);
  Fail(code, refusal.message);
}

void CopyAllocator::copy_data(void* to, const void* from, size_t size) const {
  if (size == 0) return;
  if (from == data_) AskPermission();
  if (device_.is_cpu()) return default_copy_data(to, from, size);
  // The CUDA allocator's own copy is on the default stream, which the write need not follow.
  const OwnCalls own_calls;
  const auto bytes = [&](const void* data) {
    return at::from_blob(const_cast<void*>(data), {static_cast<int64_t>(size)},
                         at::dtype(at::kByte).device(device_));
  };
  bytes(to).copy_(bytes(from));
}

// A lazy clone that outlived the storage would be the last reference, and write in place.
bool CopyAllocator::is_simple_data_ptr(const c10::DataPtr& data) const {
  TORCH_CHECK(data.get_deleter() != kReadOnlyDeleter,
              "cannot lazily clone read-only memory from Gangway. Use clone().");
  return c10::GetAllocator(device_.type())->is_simple_data_ptr(data);
}

ForeignStorage::ForeignStorage(void* data, size_t size, c10::Device device, const gw_memory& memory)
    : allocation_(new Allocation) {
  if ((memory.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    if (memory.struct_size > offsetof(gw_memory, before_copy))
      allocation_->before_copy = memory.before_copy;
    c10::DataPtr read_only = ReadOnlyData(allocation_, data, device);
    storage_ = Anchor(std::move(read_only), size, allocation_->copier);
    return;
  }
  c10::DataPtr pointer(data, allocation_, &Unreference, device);
  if (device.is_cuda()) {
    storage_ = Anchor(std::move(pointer), size, c10::GetAllocator(c10::kCUDA));
  } else {
    storage_ = c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                            std::move(pointer), c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  }
}

void ForeignStorage::Adopt(gw_owner owner) noexcept { allocation_->owner = owner; }

[[gnu::noinline]] void Pin(const c10::Storage& storage, gw_memory* memory) {
  const bool copy_on_write = IsCopyOnWrite(storage);
  const size_t size = memory->allocation_size = storage.nbytes();
  memory->flags = copy_on_write ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  if (memory->struct_size > offsetof(gw_memory, kept_size) && size != 0 &&
      size <= memory->kept_size) {
    memory->tensor.data = DataOf(storage).get();
    const uintptr_t offset = reinterpret_cast<uintptr_t>(memory->tensor.data) -
                             reinterpret_cast<uintptr_t>(memory->kept_data);
    if (offset <= memory->kept_size - size) return;
  }
  c10::DataPtr pin = copy_on_write ? ShareReadOnly(storage).first : ShareWritable(storage);
  memory->tensor.data = pin.get();
  memory->owner.drop = pin.get_deleter();
  memory->owner.context = pin.release_context();
}

// One that has been written, and then lazily cloned, may have the same deleter again.
bool IsReadOnly(const c10::Storage& storage) {
  if (DataOf(storage).get_deleter() != kReadOnlyDeleter) return false;
  const auto* anchored = dynamic_cast<const AnchoredStorage*>(storage.unsafeGetStorageImpl());
  return anchored != nullptr && anchored->IsAt(DataOf(storage));
}

void MarkHeldByUser(const c10::Storage& storage) {
  if (IsReadOnly(storage))
    static_cast<AnchoredStorage*>(storage.unsafeGetStorageImpl())->held_by_user = true;
}

bool IsPrivateReadOnly(const c10::Storage& storage) {
  return IsReadOnly(storage) &&
         !static_cast<AnchoredStorage*>(storage.unsafeGetStorageImpl())->held_by_user;
}

c10::Storage ShareCopyOnWrite(const c10::Storage& storage) {
  auto [data, copier] = ShareReadOnly(storage);
  return Anchor(std::move(data), storage.nbytes(), copier);
}

}  // namespace gangway::pytorch
