// Pins on memory that PyTorch must still know for what it is. It tells by a storage's deleter or by
// that deleter's context, so each kind of pin leaves the one that matters as it was.
#include <ATen/MapAllocator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <pthread.h>

#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "storage.h"

// From libshm.h, which conda's PyTorch does not install. It is the sharing strategy file_system.
class THManagedMapAllocator {
 public:
  [[gnu::visibility("default")]] static THManagedMapAllocator* fromDataPtr(  // NOLINT(*-naming)
      const c10::DataPtr& data);
};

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

  // A data loader's forked workers drop tensors too.
  PinTable() {
    const auto unlock = [] { Get().mutex.unlock(); };
    pthread_atfork([] { Get().mutex.lock(); }, unlock, unlock);
  }

  std::mutex mutex;
  // Several storages may wrap one address, and one may have had several.
  std::map<std::pair<const c10::StorageImpl*, void*>, Pinned*> pinned;
  std::unordered_map<void*, CountedBlock> blocks;  // by context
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

void UnreferenceBlock(void* context) {
  PinTable& table = PinTable::Get();
  std::unique_lock lock(table.mutex);
  const auto block = table.blocks.find(context);
  if (--block->second.references != 0) return;
  const c10::DeleterFnPtr deleter = block->second.deleter;
  table.blocks.erase(block);
  lock.unlock();
  deleter(context);
}

bool IsMapped(const c10::DataPtr& data) {
  return at::MapAllocator::fromDataPtr(data) != nullptr ||
         at::RefcountedMapAllocator::fromDataPtr(data) != nullptr ||
         THManagedMapAllocator::fromDataPtr(data) != nullptr;
}

bool IsPageLocked(const c10::Storage& storage) {
  return storage.allocator() != nullptr && storage.allocator() == at::getHostAllocator(c10::kCUDA);
}

}  // namespace

std::optional<c10::DataPtr> PinOnHost(const c10::Storage& storage) {
  c10::DataPtr& data = DataOf(storage);
  void* const context = data.get_context();
  if (context == nullptr) return c10::DataPtr(data.get(), data.device());  // It owns nothing.
  if (context != data.get() && !IsPageLocked(storage)) {
    if (!IsMapped(data)) return std::nullopt;
    return c10::DataPtr(
        data.get(), new c10::Storage(storage),
        [](void* held) { delete static_cast<c10::Storage*>(held); }, data.device());
  }
  PinTable& table = PinTable::Get();
  const std::scoped_lock lock(table.mutex);
  const c10::DeleterFnPtr own = data.get_deleter();
  const auto [block, is_new] = table.blocks.try_emplace(context, own, 1);
  if (own != &UnreferenceBlock) {
    if (!is_new) return std::nullopt;  // Another storage claims the same block.
    std::ignore = data.compare_exchange_deleter(own, &UnreferenceBlock);
  }
  ++block->second.references;
  return c10::DataPtr(data.get(), context, &UnreferenceBlock, data.device());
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
