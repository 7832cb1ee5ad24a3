#include "device_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <mutex>

#include "bridge/plugins/torch/storage.h"
#include "bridge/plugins/torch/types.h"
#include "device.h"

namespace gangway::pytorch {
namespace {

// Guards the list of blocks, and the allocators' tables.
constinit std::mutex memory_mutex;
constinit Block* newest_block = nullptr;

void ReleaseBlock(void* block) { c10::intrusive_ptr<Block>::reclaim(static_cast<Block*>(block)); }

c10::DataPtr PointerTo(c10::intrusive_ptr<Block> block, void* address, c10::DeviceIndex index) {
  return {address, block.release(), &ReleaseBlock, {c10::kPrivateUse1, index}};
}

// Takes the place of the CPU's allocator, for AllocateFor. oneDNN frees by address alone, so the
// device's blocks are told from the host's by a table.
class SharingAllocator final : public c10::Allocator {
 public:
  static SharingAllocator& Get() {
    static auto* const kInstance = new SharingAllocator;
    return *kInstance;
  }

  c10::DataPtr allocate(size_t size) override {
    const c10::DeviceIndex index = AllocateFor::target;
    if (index < 0 || size == 0) return usual_.allocate(size);
    const AllocateFor not_for_the_device_itself(-1);
    gw_device_memory* memory = nullptr;
    void* address = nullptr;
    CallDevice(&gw_framework_device::allocate, index, size, &memory, &address);
    const std::scoped_lock lock(memory_mutex);
    on_device_.emplace(address, Entry{memory, index});
    return {address, address, &Free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* to, const void* from, size_t size) const override {
    usual_.copy_data(to, from, size);
  }

  // Another reference to the memory, if it is that device's.
  static gw_device_memory* Share(const c10::DataPtr& data, c10::DeviceIndex index) {
    if (data.get_deleter() != &Free) return nullptr;
    SharingAllocator& self = Get();
    const std::scoped_lock lock(memory_mutex);
    const Entry& entry = self.on_device_.at(data.get());
    if (entry.index != index) return nullptr;
    registered_device.table->retain(entry.memory);
    return entry.memory;
  }

 private:
  struct Entry {
    gw_device_memory* memory;
    c10::DeviceIndex index;
  };

  static void Free(void* address) {
    SharingAllocator& self = Get();
    std::unique_lock lock(memory_mutex);
    const auto found = self.on_device_.find(address);
    if (found == self.on_device_.end()) {
      lock.unlock();
      return self.usual_.raw_deallocate(address);
    }
    gw_device_memory* memory = found->second.memory;
    self.on_device_.erase(found);
    lock.unlock();
    registered_device.table->release(memory);
  }

  c10::Allocator& usual_ = *c10::GetCPUAllocator();
  ska::flat_hash_map<void*, Entry> on_device_;
};

class PinningAllocator final : public c10::Allocator {
 public:
  static PinningAllocator& Get() {
    static auto* const kInstance = new PinningAllocator;
    return *kInstance;
  }

  c10::DataPtr allocate(size_t size) override {
    void* address = c10::alloc_cpu(std::max<size_t>(size, 1));
    const std::scoped_lock lock(memory_mutex);
    addresses.insert(address);
    return {address, address, &Free, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  ska::flat_hash_set<const void*> addresses;

 private:
  static void Free(void* address) {
    const std::scoped_lock lock(memory_mutex);
    Get().addresses.erase(address);
    c10::free_cpu(address);
  }
};

// The device itself is asked for opaque memory only when a kernel or a transfer needs that.
c10::DataPtr AllocateBlank(size_t size, c10::DeviceIndex index) {
  const AllocateFor scope(index);
  return MoveToDevice(c10::Storage({}, static_cast<int64_t>(size), c10::GetCPUAllocator()), index,
                      /*blank=*/true);
}

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    return AllocateBlank(size, Resolved(c10::kPrivateUse1).index());
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*size*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "memory on ", registered_device.table->name,
                                " cannot be copied by its address. Use clone().");
  }
};

c10::Storage WrapMemory(const gw_memory& memory) {
  const auto index = static_cast<c10::DeviceIndex>(memory.tensor.device.device_id);
  auto block = c10::make_intrusive<Block>(static_cast<gw_device_memory*>(memory.owner.context),
                                          memory.tensor.data, index);
  return DeviceStorage(PointerTo(std::move(block), memory.tensor.data, index),
                       memory.allocation_size);
}

void PinMemory(const c10::Storage& storage, gw_memory* memory) {
  gw_device_memory* own = Block::Of(storage).Memory();
  registered_device.table->retain(own);
  memory->owner = {own, registered_device.table->release};
  memory->tensor.data = DataOf(storage).get();
  memory->allocation_size = storage.nbytes();
  memory->flags = 0;
}

}  // namespace

Block::Block(gw_device_memory* memory, void* address, c10::DeviceIndex index)
    : address_(address), index_(index), memory_(memory) {
  Enlist();
}

Block::Block(c10::Storage host, c10::DeviceIndex index, bool blank)
    : host_(std::move(host)),
      address_(DataOf(host_).get()),
      index_(index),
      blank_(blank),
      memory_(SharingAllocator::Share(DataOf(host_), index)) {
  Enlist();
}

void Block::Enlist() {
  const std::scoped_lock lock(memory_mutex);
  older_ = std::exchange(newest_block, this);
  if (older_ != nullptr) older_->newer_ = this;
}

Block::~Block() {
  std::unique_lock lock(memory_mutex);
  (newer_ != nullptr ? newer_->older_ : newest_block) = older_;
  if (older_ != nullptr) older_->newer_ = newer_;
  lock.unlock();
  if (gw_device_memory* memory = memory_) registered_device.table->release(memory);
}

bool Block::IsIn(const c10::Storage& storage) {
  return DataOf(storage).get_deleter() == &ReleaseBlock;
}

Block& Block::Of(const c10::Storage& storage) {
  TORCH_CHECK(IsIn(storage), "this tensor's memory is not from the allocator of ",
              registered_device.table->name,
              ". Make it with torch.empty, or copy it from the host.");
  return *static_cast<Block*>(DataOf(storage).get_context());
}

c10::Storage Block::FindByAddress(const c10::Storage& storage) {
  void* address = DataOf(storage).get();
  const c10::DeviceIndex index = Resolved(storage.device()).index();
  if (storage.nbytes() == 0) return DeviceStorage(0, index);
  std::unique_lock lock(memory_mutex);
  Block* block = newest_block;
  while (block != nullptr && block->address_ != address) block = block->older_;
  if (block == nullptr) return storage;
  gw_device_memory* memory = block->Memory();
  registered_device.table->retain(memory);
  lock.unlock();
  return DeviceStorage(
      PointerTo(c10::make_intrusive<Block>(memory, address, index), address, index),
      storage.nbytes());
}

gw_device_memory* Block::Memory() {
  if (has_memory()) return memory_;
  const gw_owner owner = {new c10::Storage(host_),
                          [](void* held) { delete static_cast<c10::Storage*>(held); }};
  gw_device_memory* made = nullptr;
  CallDevice(&gw_framework_device::adopt, index_, address_, host_.nbytes(), owner, blank_ ? 1 : 0,
             &made);
  if (gw_device_memory* none = nullptr; !memory_.compare_exchange_strong(none, made))
    registered_device.table->release(made);
  return memory_;
}

void Block::ToHost(bool writes, const gw_intercepted_op* op) {
  if (has_memory())
    return CallDevice(&gw_framework_device::to_host, memory_.load(), writes ? 1 : 0, op);
  if (writes) blank_ = false;
}

c10::DataPtr MoveToDevice(c10::Storage host, c10::DeviceIndex index, bool blank) {
  void* address = DataOf(host).get();
  return PointerTo(c10::make_intrusive<Block>(std::move(host), index, blank), address, index);
}

c10::Storage DeviceStorage(c10::DataPtr data, size_t size) {
  c10::Allocator* allocator = c10::GetAllocator(c10::kPrivateUse1);
  return {c10::Storage::use_byte_size_t(), size, std::move(data), allocator, /*resizable=*/true};
}

c10::Storage DeviceStorage(size_t size, c10::DeviceIndex index) {
  return DeviceStorage(AllocateBlank(size, index), size);
}

c10::Allocator& PinnedMemory() { return PinningAllocator::Get(); }

bool IsPinned(const void* data) {
  const std::scoped_lock lock(memory_mutex);
  return PinningAllocator::Get().addresses.count(data) != 0;
}

void RegisterMemory() {
  // A data loader's forked workers free memory too.
  const auto unlock = [] { memory_mutex.unlock(); };
  pthread_atfork([] { memory_mutex.lock(); }, unlock, unlock);
  c10::SetAllocator(c10::kPrivateUse1, new DeviceAllocator, UINT8_MAX);
  if (registered_device.table->shares_memory != 0)
    c10::SetCPUAllocator(&SharingAllocator::Get(), UINT8_MAX);
  own_device = new OwnDevice{registered_device.table->type, WrapMemory, PinMemory};
}

}  // namespace gangway::pytorch
