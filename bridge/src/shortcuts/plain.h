// What the shortcuts count as plain: tensors whose memory no device or outsider has a say in.
#ifndef GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_
#define GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_

#include "bridge/src/core.h"
#include "bridge/src/legacy_value.h"

namespace gangway::internal {

// Calling a cold function keeps the ways out of a shortcut from being laid out in its middle.
[[gnu::cold, gnu::noinline]] inline bool GiveUp() {
  asm("");  // or the call would be optimised away
  return false;
}

inline const DenseHostTensor* AsDenseHost(const TensorBox& box) {
  return Boxing<DenseHostTensor>::Unbox(box);
}

inline bool IsPlain(const DenseTensor& tensor) {
  const Allocation& allocation = *tensor.buffer()->allocation();
  return allocation.allocator().info().kind == MemoryKind::kPageable && !allocation.on_device();
}

// It must also be as it was made.
inline bool IsPlain(const LegacyValue& value) {
  if (value.device().is_gpu() || !IsDense(value.dtype()) || value.lazy() || value.is_volatile())
    return GiveUp();
  return value.home() == nullptr || (!value.left_behind() && IsPlain(*value.home()));
}

// Whether lending a plain tensor to the plugin is all that the planner would do.
bool TakesOneShare(Core& core, const LoadedPlugin& loaded, const DenseHostTensor& tensor);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_
