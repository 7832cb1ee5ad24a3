// Making a caller's memory safe to write, and copying into it.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_WRITES_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_WRITES_H_

#include "invocation.h"

namespace gangway::internal {

// Finds the memory of each written operand, and sees to it that writing there
// changes nothing that must not change. Refuses before it changes anything.
absl::Status PrepareWrites(Invocation& invocation);

// Drops Gangway's own hold on the buffer's bytes, and says whether an immutable value still has
// one.
bool StillHeld(Services& services, const Buffer& buffer);

// Gives the buffer, and so all its tensors, a private copy of its bytes with room for `size`.
absl::Status MoveToPrivateCopy(Services& services, const CallOptions& options, OpCounters* op,
                               const Ref<Buffer>& buffer, size_t size, CopyReason reason);

// Copies between tensors of one dtype and shape on the context's device.
absl::Status CopyInto(Services& services, const ConversionContext& context, const DenseTensor& from,
                      const DenseTensor& to);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_WRITES_H_
