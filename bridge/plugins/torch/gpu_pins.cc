#include "gpu_pins.h"

#include <ATen/core/CachingHostAllocator.h>

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "storage.h"

namespace gangway::pytorch {
namespace {

using Context = std::unique_ptr<void, c10::DeleterFnPtr>;

struct Pinned {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  void* data;
  Context context;
  int64_t pins = 0;
};

struct CountedBlock {
  c10::DeleterFnPtr deleter;
  int64_t references;  // the storage's, and the pins'
};

// Never destroyed: pins may outlive static objects.
struct PinTable {
  static PinTable& Get() {
    static auto* const kInstance = new PinTable;
    return *kInstance;
  }

  std::mutex mutex;
  // Several storages may wrap one address, and one may have had several.
  std::map<std::pair<const c10::StorageImpl*, void*>, Pinned*> pinned;
  std::map<void*, CountedBlock> page_locked;  // by context
};

void GiveBack(c10::DataPtr& data, Context context) {
  if (data.get_context() == nullptr && data.get_deleter() == context.get_deleter()) {
    data.move_context().reset(context.release());
    return;
  }
  // Something has wrapped the pointer since, as sharing it with another process does.
  auto* both = new std::pair<Context, Context>(std::move(context), data.move_context());
  data = {data.get(), both, [](void* held) { delete static_cast<decltype(both)>(held); },
          data.device()};
}

void Unpin(void* pin) {
  auto* pinned = static_cast<Pinned*>(pin);
  // These go after the lock. Taking or dropping a reference to a storage can need the GIL.
  const c10::intrusive_ptr<c10::StorageImpl> storage = pinned->storage.lock();
  std::unique_ptr<Pinned> last;
  PinTable& table = PinTable::Get();
  const std::scoped_lock lock(table.mutex);
  if (--pinned->pins != 0) return;
  last.reset(pinned);
  table.pinned.erase({pinned->storage._unsafe_get_target(), pinned->data});
  if (!storage) return;
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (data.get() == pinned->data) GiveBack(data, std::move(pinned->context));
}

void UnreferencePageLocked(void* context) {
  PinTable& table = PinTable::Get();
  std::unique_lock lock(table.mutex);
  const auto block = table.page_locked.find(context);
  if (--block->second.references != 0) return;
  const c10::DeleterFnPtr deleter = table.page_locked.extract(block).mapped().deleter;
  lock.unlock();
  deleter(context);
}

}  // namespace

bool IsPageLocked(const c10::Storage& storage) {
  return storage.allocator() != nullptr &&
         storage.allocator() == at::getHostAllocator(c10::kCUDA) &&
         DataOf(storage).get_context() != nullptr;
}

c10::DataPtr PinPageLocked(const c10::Storage& storage) {
  PinTable& table = PinTable::Get();
  const std::scoped_lock lock(table.mutex);
  c10::DataPtr& data = DataOf(storage);
  if (const c10::DeleterFnPtr own = data.get_deleter(); own != &UnreferencePageLocked) {
    table.page_locked.insert({data.get_context(), {own, 1}});
    std::ignore = data.compare_exchange_deleter(own, &UnreferencePageLocked);
  }
  ++table.page_locked.at(data.get_context()).references;
  return {data.get(), data.get_context(), &UnreferencePageLocked, data.device()};
}

c10::DataPtr PinOnGpu(const c10::Storage& storage) {
  PinTable& table = PinTable::Get();
  const std::scoped_lock lock(table.mutex);
  c10::DataPtr& data = DataOf(storage);
  auto known = table.pinned.find({storage.unsafeGetStorageImpl(), data.get()});
  if (known == table.pinned.end()) {
    if (data.get_context() == nullptr) return {data.get(), data.device()};  // It owns nothing.
    const c10::DeleterFnPtr deleter = data.get_deleter();
    auto* first =
        new Pinned{storage.getWeakStorageImpl(), data.get(), {data.release_context(), deleter}};
    known = table.pinned.insert({{storage.unsafeGetStorageImpl(), data.get()}, first}).first;
  }
  Pinned* pinned = known->second;
  ++pinned->pins;
  return {data.get(), pinned, &Unpin, data.device()};
}

}  // namespace gangway::pytorch
