#include "plain.h"

#include <bit>

namespace gangway::internal {
namespace {

[[gnu::cold, gnu::noinline]] bool PlansOneShare(Core& core, const Plugin& plugin,
                                                const DenseHostTensor& tensor) {
  const auto hops =
      core.router().Plan(tensor, {plugin.type(), Device::Cpu(), CopyPolicy::kIfNeeded});
  return hops.ok() && hops->size() == 1 && !hops->front().reason;
}

}  // namespace

bool TakesOneShare(Core& core, const LoadedPlugin& loaded, const DenseHostTensor& tensor) {
  if (tensor.shape().size() > loaded.plugin->max_rank() || !core.router().pristine()) [[unlikely]] {
    return false;
  }
  // With the dtype, this is all that a route from plain memory depends on.
  const MemoryTraits traits = MemoryTraits::Of(tensor);
  const uint64_t kind =
      uint64_t{1} << (std::countr_zero(traits.address | Allocator::kAlignment) << 3 |
                      traits.compact << 2 | traits.negative_strides << 1 | int{traits.read_only});
  std::atomic<uint64_t>& known = loaded.known_to_share[static_cast<size_t>(tensor.dtype())];
  if ((known.load(std::memory_order_relaxed) & kind) != 0) [[likely]] {
    return true;
  }
  if (!PlansOneShare(core, *loaded.plugin, tensor)) return false;
  known.fetch_or(kind, std::memory_order_relaxed);
  return true;
}

}  // namespace gangway::internal
