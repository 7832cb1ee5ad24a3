#include "storage.h"

#include <c10/core/impl/COWDeleter.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

namespace gangway::pytorch {

// A counted reference to memory: the context of a storage's DataPtr and of each pin on it. PyTorch
// has c10::RefcountedDeleterContext for this, but applying it copies a copy-on-write storage.
struct Allocation {
  std::atomic<int64_t> references = 1;
  gw_owner owner = {};
};

namespace {

using c10::impl::cow::cow_deleter;
using c10::impl::cow::COWDeleterContext;

void Unreference(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  if (allocation->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  const gw_owner owner = allocation->owner;
  delete allocation;
  if (owner.drop != nullptr) owner.drop(owner.context);
}

// Another reference to an Allocation's or a copy-on-write DataPtr.
c10::DataPtr Share(const c10::DataPtr& data) {
  if (data.get_deleter() == &cow_deleter) {
    static_cast<COWDeleterContext*>(data.get_context())->increment_refcount();
  } else {
    static_cast<Allocation*>(data.get_context())->references.fetch_add(1);
  }
  return {data.get(), data.get_context(), data.get_deleter(), data.device()};
}

// The device's allocator, except that it refuses lazy clones of memory that is still shared. A
// clone that outlived the storage would be the last reference, and write the memory in place.
class NoLazyCloneAllocator final : public c10::Allocator {
 public:
  static c10::Allocator* For(c10::Device device) {
    // Never destroyed: storages may outlive static objects.
    static auto* const host = new NoLazyCloneAllocator(c10::kCPU);
    static auto* const gpu = new NoLazyCloneAllocator(c10::kCUDA);
    return device.is_cuda() ? gpu : host;
  }

  c10::DataPtr allocate(size_t size) override { return c10::GetAllocator(type_)->allocate(size); }
  void copy_data(void* to, const void* from, size_t size) const override {
    c10::GetAllocator(type_)->copy_data(to, from, size);
  }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    TORCH_CHECK(data.get_deleter() != &cow_deleter,
                "cannot lazily clone read-only memory from Gangway. Use clone().");
    return c10::GetAllocator(type_)->is_simple_data_ptr(data);
  }

 private:
  explicit NoLazyCloneAllocator(c10::DeviceType type) : type_(type) {}

  c10::DeviceType type_;
};

// Holds a second reference to its first memory for as long as it lives. Copy-on-write memory then
// never has a last reference, which PyTorch would write in place. And GPU memory outlasts the
// queued copy that moves the storage elsewhere.
class AnchoredStorage final : public c10::StorageImpl {
 public:
  AnchoredStorage(c10::DataPtr data, size_t size, c10::Allocator* allocator)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(size), Share(data), allocator,
                    /*resizable=*/true),
        anchor_(std::move(data)) {}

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

}  // namespace

ForeignStorage::ForeignStorage(void* data, size_t size, c10::Device device, uint64_t dlpack_flags)
    : allocation_(new Allocation) {
  c10::DataPtr pointer(data, allocation_, &Unreference, device);
  if ((dlpack_flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    auto* context = new COWDeleterContext(pointer.move_context());
    storage_ =
        Anchor({data, context, &cow_deleter, device}, size, NoLazyCloneAllocator::For(device));
  } else if (device.is_cuda()) {
    storage_ = Anchor(std::move(pointer), size, c10::GetAllocator(c10::kCUDA));
  } else {
    storage_ = c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                            std::move(pointer), c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  }
}

void ForeignStorage::Adopt(gw_owner owner) noexcept { allocation_->owner = owner; }

void Pin(const c10::Storage& storage, gw_memory* memory) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  memory->allocation_size = storage.nbytes();
  const bool copy_on_write = IsCopyOnWrite(storage);
  c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (!copy_on_write && data.get_deleter() != &Unreference) {
    // Only the context changes. Threads that read the tensor see the same address throughout.
    auto* allocation = new Allocation;
    if (data.get_context() != nullptr) {
      allocation->owner.drop = data.get_deleter();
      allocation->owner.context = data.release_context();
    }
    data = c10::DataPtr(data.get(), allocation, &Unreference, data.device());
  }
  memory->tensor.data = data.get();
  memory->flags = copy_on_write ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  memory->owner = {Share(data).release_context(), data.get_deleter()};
}

bool IsReadOnly(const c10::Storage& storage) {
  return IsCopyOnWrite(storage) &&
         storage.allocator() == NoLazyCloneAllocator::For(storage.device());
}

c10::Storage ShareCopyOnWrite(const c10::Storage& storage) {
  return Anchor(Share(storage.data_ptr()), storage.nbytes(),
                NoLazyCloneAllocator::For(storage.device()));
}

}  // namespace gangway::pytorch
