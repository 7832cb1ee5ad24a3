// Spreads what every op writes, such as a counter, over cache lines, so that threads do not slow
// one another.
#ifndef GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARDS_H_
#define GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARDS_H_

#include <cstddef>

namespace gangway::internal {

inline constexpr size_t kCacheLine = 64;
// Each of the first few belongs to one thread, for as long as that lives. Other threads share the
// rest.
inline constexpr size_t kNumOwnShards = 8;
inline constexpr size_t kNumShards = 12;

// This thread's shard.
size_t ThisShard();

}  // namespace gangway::internal

#endif  // GANGWAY_HOST_RUNTIME_INTERNAL_BASE_SHARDS_H_
