#include "gangway/allocator.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <limits>
#include "host_runtime/internal/base/text.h"

namespace gangway {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

// Faulting fresh memory in by small pages takes several times as long as filling it. Many systems
// give huge pages only to those who ask, and a refusal does no harm.
[[gnu::noinline]] void AskForHugePages(uint8_t* block, size_t size) {
  const size_t skip = -reinterpret_cast<uintptr_t>(block) % kHugePageBytes;
  madvise(block + skip, (size - skip) / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

// aligned_alloc bypasses glibc's per-thread cache, which makes it several times slower than malloc
// for small tensors. So this over-allocates, and keeps the padding's size in its last byte.
class MallocAllocator final : public Allocator {
 public:
  MallocAllocator() : Allocator({}) {}

  absl::StatusOr<void*> Allocate(size_t size, Stream* /*stream*/) override {
    constexpr size_t kLargest = std::numeric_limits<ptrdiff_t>::max() - kAlignment;
    auto* block = static_cast<uint8_t*>(size > kLargest ? nullptr : std::malloc(size + kAlignment));
    if (block == nullptr) {
      return absl::ResourceExhaustedError(internal::Cat("out of host memory for ", size, " bytes"));
    }
    if (size >= 2 * kHugePageBytes) [[unlikely]] {
      AskForHugePages(block, size);
    }
    const size_t padding = kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
    block[padding - 1] = static_cast<uint8_t>(padding);
    return block + padding;
  }

  void Deallocate(void* data, size_t /*size*/, Stream* /*stream*/) noexcept override {
    auto* bytes = static_cast<uint8_t*>(data);
    std::free(bytes - bytes[-1]);
  }
};

}  // namespace

Ref<Allocator> HostAllocator() {
  // Stateless, and never destroyed: buffers may outlive static destructors.
  static Allocator* const kAllocator = new MallocAllocator;
  return Ref<Allocator>::Share(kAllocator);
}

}  // namespace gangway
