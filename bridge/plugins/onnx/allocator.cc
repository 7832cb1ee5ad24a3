// Where every session gets its results and its scratch memory.
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "library.h"

namespace gangway::onnx {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kOverrun = 64;  // Some kernels read a little past the end.
constexpr size_t kLeastKept = size_t{64} << 10;
constexpr size_t kMostKeptBytes = size_t{128} << 20;

// It lies just before the block.
struct BlockHeader {
  void* allocation;
  size_t size;
};

BlockHeader& HeaderOf(void* block) { return static_cast<BlockHeader*>(block)[-1]; }

struct KeptBlocks {
  KeptBlocks() { blocks.reserve(kMostKeptBytes / kLeastKept + 1); }

  std::mutex mutex;
  std::vector<void*> blocks;  // the oldest first
  size_t bytes = 0;
};

KeptBlocks& Kept() {
  static auto* const kInstance = new KeptBlocks;
  return *kInstance;
}

void* TakeKept(size_t size) {
  KeptBlocks& kept = Kept();
  const std::scoped_lock lock(kept.mutex);
  const auto found = std::find_if(kept.blocks.rbegin(), kept.blocks.rend(), [&](void* each) {
    return HeaderOf(each).size >= size && HeaderOf(each).size - size <= size / 4;
  });
  if (found == kept.blocks.rend()) return nullptr;
  void* block = *found;
  kept.blocks.erase(std::next(found).base());
  kept.bytes -= HeaderOf(block).size;
  return block;
}

void* AllocateBlock(OrtAllocator* /*self*/, size_t size) {
  if (void* block = size >= kLeastKept ? TakeKept(size) : nullptr) return block;
  size_t room = size + kAlignment + kOverrun;
  void* allocation = size < SIZE_MAX / 2 ? std::malloc(sizeof(BlockHeader) + room) : nullptr;
  // ONNX Runtime catches this from its own allocator, and not every kernel looks for null.
  if (allocation == nullptr) throw std::bad_alloc();
  void* block = static_cast<BlockHeader*>(allocation) + 1;
  std::align(kAlignment, size, block, room);
  HeaderOf(block) = {allocation, size};
  return block;
}

void FreeBlock(OrtAllocator* /*self*/, void* block) {
  if (block == nullptr) return;
  const BlockHeader header = HeaderOf(block);
  if (header.size < kLeastKept || header.size > kMostKeptBytes) return std::free(header.allocation);
  KeptBlocks& kept = Kept();
  const std::scoped_lock lock(kept.mutex);
  kept.blocks.push_back(block);
  for (kept.bytes += header.size; kept.bytes > kMostKeptBytes;
       kept.blocks.erase(kept.blocks.begin())) {
    kept.bytes -= HeaderOf(kept.blocks.front()).size;
    std::free(HeaderOf(kept.blocks.front()).allocation);
  }
}

}  // namespace

OrtAllocator* ReusingAllocator() {
  static OrtAllocator allocator = [] {
    const auto unlock = [] { Kept().mutex.unlock(); };
    pthread_atfork([] { Kept().mutex.lock(); }, unlock, unlock);
    return OrtAllocator{
        .version = 1,
        .Alloc = AllocateBlock,
        .Free = FreeBlock,
        .Info = [](const OrtAllocator*) -> const OrtMemoryInfo* { return ort.host; }};
  }();
  return &allocator;
}

}  // namespace gangway::onnx
