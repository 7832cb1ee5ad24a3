// The buffers that someone outside Gangway can reach. When their memory comes in again under
// another name, this is how it is recognised, so that ops on both are ordered.
#ifndef GANGWAY_BRIDGE_SRC_LEGACY_EXPOSED_BUFFERS_H_
#define GANGWAY_BRIDGE_SRC_LEGACY_EXPOSED_BUFFERS_H_

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "address_index.h"
#include "host_runtime/internal/async/handle_state.h"
#include "host_runtime/internal/memory/buffer_state.h"

namespace gangway::internal {

class ExposedBuffers : public std::enable_shared_from_this<ExposedBuffers> {
 public:
  // Marks the buffer as exposed, remembers it for as long as it lives, and gives it one order with
  // the buffers that it overlaps. A read-only buffer needs none of that.
  void Add(const Ref<Buffer>& buffer);

  // The same for memory that is read-only to Gangway, but that its owner may write.
  void AddImport(const Ref<Buffer>& buffer);

  // The same, less the marking.
  void Index(const Ref<Buffer>& buffer);

  // Add, for memory that an opaque value is made of. The two get one order.
  void AddPart(const Ref<Buffer>& part, OrderSlot& whole);

  // Buffer::MoveTo, for a buffer that may be exposed. Outsiders keep the old allocation.
  void Move(Buffer& buffer, Ref<Allocation> allocation);

  std::vector<Ref<Buffer>> Overlapping(AddressRange range);
  // A writable buffer that holds all of `range`, or null.
  Ref<Buffer> Find(AddressRange range);

 private:
  void Forget(const Buffer* buffer);

  const Ref<Sequencer> sequencer_ = MakeRef<Sequencer>();
  std::mutex mutex_;
  AddressIndex<Buffer*> index_;
  std::map<const Buffer*, AddressIndex<Buffer*>::Position> positions_;
};

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_LEGACY_EXPOSED_BUFFERS_H_
