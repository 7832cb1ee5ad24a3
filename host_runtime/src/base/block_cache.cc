// An op makes and drops a dozen small objects, so each thread keeps a few freed blocks of each
// size.
#include <array>
#include <cstdint>
#include <utility>

#include "gangway/ref.h"

namespace gangway::internal {
namespace {

constexpr size_t kBlockStep = 64;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr uint8_t kBlocksKept = 0;  // a sanitizer has to see every free
#else
constexpr uint8_t kBlocksKept = 8;
#endif

// Plain values, so that it stays usable from destructors that run after the thread's reaper.
struct BlockCache {
  static constexpr size_t kNumSizes = 8;

  std::array<void*, kNumSizes> first;  // each block holds the address of the next
  std::array<uint8_t, kNumSizes> room;
  bool started;
};
thread_local constinit BlockCache block_cache{};

struct BlockReaper {
  ~BlockReaper() {
    block_cache.room = {};
    for (void*& block : block_cache.first) {
      while (block != nullptr) ::operator delete(std::exchange(block, *static_cast<void**>(block)));
    }
  }
};

[[gnu::noinline]] void FreeUncached(void* block) {
  ::operator delete(block);
  if (kBlocksKept == 0 || std::exchange(block_cache.started, true)) return;
  thread_local const BlockReaper reaper;
  block_cache.room.fill(kBlocksKept);
}

}  // namespace

void* AllocateBlock(size_t size) {
  const size_t index = (size - 1) / kBlockStep;
  if (kBlocksKept == 0 || index >= BlockCache::kNumSizes) return ::operator new(size);
  BlockCache& cache = block_cache;
  void* block = cache.first[index];
  if (block == nullptr) [[unlikely]] {
    return ::operator new((index + 1) * kBlockStep);
  }
  cache.first[index] = *static_cast<void**>(block);
  ++cache.room[index];
  return block;
}

void FreeBlock(void* block, size_t size) noexcept {
  const size_t index = (size - 1) / kBlockStep;
  BlockCache& cache = block_cache;
  if (index >= BlockCache::kNumSizes || cache.room[index] == 0) [[unlikely]] {
    return FreeUncached(block);
  }
  --cache.room[index];
  *static_cast<void**>(block) = std::exchange(cache.first[index], block);
}

}  // namespace gangway::internal
