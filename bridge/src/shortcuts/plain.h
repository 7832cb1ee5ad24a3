// What the shortcuts count as plain: tensors whose memory no device or outsider has a say in.
#ifndef GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_
#define GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_

#include "bridge/src/core.h"
#include "bridge/src/legacy_value.h"

namespace gangway::internal {

inline const DenseHostTensor* AsDenseHost(const TensorBox& box) {
  return Boxing<DenseHostTensor>::Unbox(box);
}

inline bool IsPlain(const DenseTensor& tensor) { return tensor.buffer()->allocation()->plain(); }

// It must also be as it was made.
inline bool IsPlain(const LegacyValue& value) {
  if (value.device().is_gpu() || !IsDense(value.dtype()) || value.lazy() || value.is_volatile())
      [[unlikely]] {
    return false;
  }
  return value.home() == nullptr || (!value.left_behind() && IsPlain(*value.home()));
}

// Whether lending a plain tensor to the plugin is all that the planner would do.
bool TakesOneShare(Core& core, const LoadedPlugin& loaded, const DenseHostTensor& tensor);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_SHORTCUTS_PLAIN_H_
