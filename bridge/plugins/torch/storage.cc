#include "storage.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COW.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "gpu_pins.h"
#include "tensors.h"

namespace gangway::pytorch {

// A counted reference to memory: the context of a storage's DataPtr and of each pin on it. PyTorch
// has c10::RefcountedDeleterContext for this, but applying it copies a copy-on-write storage.
struct Allocation {
  std::atomic<int64_t> references = 1;
  gw_owner owner = {};
};

namespace {

void Unreference(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  if (allocation->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  const gw_owner owner = allocation->owner;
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

// Makes the private copy of read-only memory when that is written.
class CopyAllocator final : public c10::Allocator {
 public:
  explicit CopyAllocator(c10::Device device) : device_(device) {}

  static c10::Allocator* For(c10::Device device) {
    // Never destroyed: storages may outlive static objects.
    static auto* const all = [] {
      auto* made = new std::deque<CopyAllocator>;
      made->emplace_back(c10::kCPU);
      for (c10::DeviceIndex i = 0; i < INT8_MAX; ++i)
        made->emplace_back(c10::Device(c10::kCUDA, i));
      return made;
    }();
    return &(*all)[device.is_cuda() ? device.index() + 1 : 0];
  }

  c10::DataPtr allocate(size_t size) override {
    const c10::DeviceGuard on_device(device_);
    return c10::GetAllocator(device_.type())->allocate(size);
  }

  // The CUDA allocator's own copy is on the default stream, which the write need not follow.
  void copy_data(void* to, const void* from, size_t size) const override {
    if (device_.is_cpu()) return default_copy_data(to, from, size);
    const OwnCalls own_calls;
    const auto bytes = [&](const void* data) {
      return at::from_blob(const_cast<void*>(data), {static_cast<int64_t>(size)},
                           at::dtype(at::kByte).device(device_));
    };
    if (size != 0) bytes(to).copy_(bytes(from));
  }

  // A lazy clone that outlived the storage would be the last reference, and write in place.
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    TORCH_CHECK(data.get_deleter() != kReadOnlyDeleter,
                "cannot lazily clone read-only memory from Gangway. Use clone().");
    return c10::GetAllocator(device_.type())->is_simple_data_ptr(data);
  }

 private:
  const c10::Device device_;
};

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

 private:
  c10::DataPtr anchor_;
};

c10::Storage Anchor(c10::DataPtr data, size_t size, c10::Allocator* allocator) {
  return c10::intrusive_ptr<c10::StorageImpl>(
      c10::make_intrusive<AnchoredStorage>(std::move(data), size, allocator));
}

// A reference to the bytes of a copy-on-write storage, with kReadOnlyDeleter.
c10::DataPtr ShareReadOnly(const c10::Storage& storage) {
  const c10::DataPtr& data = DataOf(storage);
  if (data.get_deleter() == kReadOnlyDeleter) return Share(data);
  // It is a user's lazy clone, whose bytes stay as they are while there is another.
  c10::intrusive_ptr<c10::StorageImpl> clone =
      c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
  TORCH_CHECK(clone && clone->_mutable_data_ptr_no_checks().get() == data.get(),
              "cannot share this copy-on-write tensor. Use its clone().");
  auto* allocation = new Allocation{.owner = {clone.release(), [](void* held) {
                                                c10::intrusive_ptr<c10::StorageImpl>::reclaim(
                                                    static_cast<c10::StorageImpl*>(held));
                                              }}};
  return {data.get(), ReadOnlyContext(allocation), kReadOnlyDeleter, data.device()};
}

// A reference to the bytes of any other storage.
c10::DataPtr ShareWritable(const c10::Storage& storage) {
  c10::DataPtr& data = DataOf(storage);
  if (data.device().is_cuda() && data.get_deleter() != &Unreference) return PinOnGpu(storage);
  if (IsPageLocked(storage)) return PinPageLocked(storage);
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

ForeignStorage::ForeignStorage(void* data, size_t size, c10::Device device, uint64_t dlpack_flags)
    : allocation_(new Allocation) {
  if ((dlpack_flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    storage_ = Anchor({data, ReadOnlyContext(allocation_), kReadOnlyDeleter, device}, size,
                      CopyAllocator::For(device));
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

void Pin(const c10::Storage& storage, gw_memory* memory) {
  const bool copy_on_write = IsCopyOnWrite(storage);
  c10::DataPtr pin = copy_on_write ? ShareReadOnly(storage) : ShareWritable(storage);
  memory->allocation_size = storage.nbytes();
  memory->tensor.data = pin.get();
  memory->flags = copy_on_write ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  memory->owner.drop = pin.get_deleter();
  memory->owner.context = pin.release_context();
}

bool IsReadOnly(const c10::Storage& storage) {
  return DataOf(storage).get_deleter() == kReadOnlyDeleter &&
         storage.allocator() == CopyAllocator::For(storage.device());
}

c10::Storage ShareCopyOnWrite(const c10::Storage& storage) {
  return Anchor(ShareReadOnly(storage), storage.nbytes(), CopyAllocator::For(storage.device()));
}

}  // namespace gangway::pytorch
