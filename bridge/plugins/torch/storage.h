// Memory between Gangway and PyTorch: storages over foreign allocations, and pins on PyTorch's.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_STORAGE_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_STORAGE_H_

#include <c10/core/Storage.h>
#include <c10/core/impl/COWDeleter.h>

#include <optional>
#include "gangway/plugin_abi.h"

// Up to PyTorch 2.11, a storage is copy-on-write if its deleter is cow_deleter. Since then that
// deleter protects nothing: a storage has a hook, which PyTorch calls before the first write.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define GW_TORCH_HAS_WRITE_HOOK 1
#else
#define GW_TORCH_HAS_WRITE_HOOK 0
#endif

namespace gangway::pytorch {

struct Allocation;

// A resizable storage over foreign memory, which a write copies first if it is read-only. It owns
// the memory only after Adopt, so that a failure before that takes nothing.
class ForeignStorage {
 public:
  ForeignStorage(void* data, size_t size, c10::Device device, const gw_memory& memory);

  // Call it once.
  c10::Storage Take() { return std::move(storage_); }
  // The storage must still be alive.
  void Adopt(gw_owner owner) noexcept;

 private:
  c10::Storage storage_;
  Allocation* allocation_ = nullptr;
};

// Sets `memory`'s data pointer, size, flags and owner. The owner keeps the storage's present
// allocation alive, whatever becomes of the storage. Other threads may pin or read it meanwhile.
void Pin(const c10::Storage& storage, gw_memory* memory);

// data_ptr() would throw for a storage with no memory behind it, such as a fake tensor's.
inline c10::DataPtr& DataOf(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

inline bool IsCopyOnWrite(const c10::Storage& storage) {
#if GW_TORCH_HAS_WRITE_HOOK
  return storage.unsafeGetStorageImpl()->has_materializer();
#else
  return DataOf(storage).get_deleter() == &c10::impl::cow::cow_deleter;
#endif
}

// Whether it is copy-on-write over read-only memory from Gangway, rather than a user's lazy clone.
bool IsReadOnly(const c10::Storage& storage);

// Notes that PyTorch's user has a storage. Views of read-only memory then share it, as they expect.
void MarkHeldByUser(const c10::Storage& storage);
// Whether it is read-only, and only Gangway has it.
bool IsPrivateReadOnly(const c10::Storage& storage);

// Another storage over the bytes of a copy-on-write one.
c10::Storage ShareCopyOnWrite(const c10::Storage& storage);

// ---- In pins.cc ----
//
// A pin is a reference to the storage's present allocation, whatever becomes of the storage.

// The caching allocator ignores record_stream for a storage whose deleter is not its own, so the
// deleter stays. What the pins take is its context, without which it frees nothing. The last of
// them puts that back, or frees the memory if the storage has let go of it meanwhile.
c10::DataPtr PinOnGpu(const c10::Storage& storage);

// Nothing if PyTorch makes no use of either, as for memory that it has from NumPy.
//
// For an allocator's own block the context stays, and the deleter counts. By that context
// _lazy_clone accepts it, and a non-blocking copy finds a page-locked block. Shared and mapped
// memory is known by both. It is never resized, so its pin is the storage itself.
std::optional<c10::DataPtr> PinOnHost(const c10::Storage& storage);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_STORAGE_H_
