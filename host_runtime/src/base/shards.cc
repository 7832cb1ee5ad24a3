#include "host_runtime/internal/base/shards.h"

#include <array>
#include <atomic>

namespace gangway::internal {
namespace {

constinit std::array<std::atomic<bool>, kNumOwnShards> shards_taken{};
thread_local constinit size_t this_shard = kNumShards;

// Destructors that run after it may still count things.
struct ShardReturner {
  ~ShardReturner() {
    shards_taken[this_shard].store(false, std::memory_order_release);
    this_shard = kNumOwnShards;
  }
};

[[gnu::cold, gnu::noinline]] size_t TakeShard() {
  for (size_t shard = 0; shard < kNumOwnShards; ++shard) {
    if (shards_taken[shard].exchange(true, std::memory_order_acquire)) continue;
    thread_local const ShardReturner returner;
    return shard;
  }
  static constinit std::atomic<size_t> turn{0};
  return kNumOwnShards + turn++ % (kNumShards - kNumOwnShards);
}

}  // namespace

size_t ThisShard() {
  if (this_shard == kNumShards) [[unlikely]] {
    this_shard = TakeShard();
  }
  return this_shard;
}

}  // namespace gangway::internal
