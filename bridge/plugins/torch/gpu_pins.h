// Pins on memory from PyTorch's caching allocators, which must still know it for their own.
#ifndef GANGWAY_BRIDGE_PLUGINS_TORCH_GPU_PINS_H_
#define GANGWAY_BRIDGE_PLUGINS_TORCH_GPU_PINS_H_

#include <c10/core/Storage.h>

namespace gangway::pytorch {

// A reference to the storage's present allocation, whatever becomes of the storage.
//
// The caching allocator ignores record_stream for a storage whose deleter is not its own, so the
// deleter stays. What the pins take is its context, without which it frees nothing. The last of
// them puts that back, or frees the memory if the storage has let go of it meanwhile.
c10::DataPtr PinOnGpu(const c10::Storage& storage);

// The same for page-locked host memory. Its allocator finds the block of a non-blocking copy by the
// storage's context and ignores the deleter, so here the context stays and the deleter counts.
bool IsPageLocked(const c10::Storage& storage);
c10::DataPtr PinPageLocked(const c10::Storage& storage);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_PLUGINS_TORCH_GPU_PINS_H_
