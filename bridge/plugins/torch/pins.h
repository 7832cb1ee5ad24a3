// Pins on memory that PyTorch must still know for what it is. It tells by a storage's deleter or by
// that deleter's context, so each kind of pin leaves the one that matters as it was.
//
// A pin is a reference to the storage's present allocation, whatever becomes of the storage.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_PINS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_PINS_H_

#include <c10/core/Storage.h>

#include <optional>

namespace gangway::pytorch {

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

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_PINS_H_
