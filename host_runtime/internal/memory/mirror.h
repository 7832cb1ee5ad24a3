// Memory of an added device that the host cannot address has a second place, on the host, where ops
// fall back. The bytes move only when the side that is stale is about to be used.
//
// That place is also the allocation's address, so views and overlaps are told as for any memory.
// Until an op falls back its pages are untouched, and take no RAM.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_MIRROR_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_MIRROR_H_

#include <atomic>
#include <mutex>

#include "gangway/buffer.h"

namespace gangway::internal {

// AddedDevices does the moving. Whoever writes either side has sole access to the allocation.
struct Mirror : ShortLived {
  enum class Side : uint8_t { kNeither, kHost, kDevice };

  Mirror(Ref<Buffer> host, void* handle, Side stale)
      : host(std::move(host)), handle(handle), stale(stale) {}
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  const Ref<Buffer> host;
  // For bytes that began on the host, these are null until the device needs them.
  std::atomic<void*> handle;
  Ref<Allocator> late_allocator;

  std::atomic<Side> stale;
  // Someone outside Gangway has the handle, so the host's side is never to be trusted.
  std::atomic<bool> foreign{false};
  std::mutex mutex;  // held while the bytes move
};

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_MEMORY_MIRROR_H_
