// Runs PyTorch's CPU kernels on the device's tensors, through host tensors at the same addresses.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_FALLBACK_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_FALLBACK_H_

#include <c10/util/flat_hash_map.h>

#include "device_memory.h"
#include "interception.h"

namespace gangway::pytorch {

// The host's views of the tensors of one call. Aliases on the device are aliases here.
class HostViews {
 public:
  // `op` is what any transfer is counted for, or null.
  HostViews(c10::DeviceIndex index, const gw_intercepted_op* op) : index_(index), op_(op) {}

  at::Tensor Of(const at::Tensor& tensor, bool written);
  // Gives each written tensor the layout and the memory that its view has now.
  void FollowWrites();
  // A host kernel's result, on the device. It is no copy if nothing else has its memory.
  at::Tensor ToDevice(const at::Tensor& result) const;

  // For an op whose work goes on after it has returned: see Block::holds.
  void HoldWhileInUse();
  // For one that has finished, and has kept the views that it wrote: makes those the tensors
  // themselves.
  void TurnIntoOriginals();

 private:
  class ViewStorage;
  struct Entry {
    const c10::StorageImpl* device;
    const c10::TensorImpl* first;  // that was viewed, and which gets the same view again
    at::Tensor view;
    bool written;
  };

  Entry* Find(const c10::StorageImpl* device);

  const c10::DeviceIndex index_;
  const gw_intercepted_op* const op_;
  c10::SmallVector<Entry, 4> entries_;
  std::optional<ska::flat_hash_map<const c10::StorageImpl*, size_t>> positions_;  // once many
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> written_;  // with their views
};

// A mirror moves whole, so two threads that write different parts of one storage would undo each
// other's writes. While one of these lives for such a write, no other thread's op runs.
class MirrorLock {
 public:
  explicit MirrorLock(bool writes_part);
  MirrorLock(const gw_op& op, c10::ArrayRef<c10::IValue> arguments);
  MirrorLock(const MirrorLock&) = delete;
  MirrorLock& operator=(const MirrorLock&) = delete;
  ~MirrorLock();

  static bool IsPart(const at::Tensor& tensor);

 private:
  void Lock(bool writes_part);

  enum class Held : uint8_t { kNot, kShared, kAlone } held_ = Held::kNot;
};

// The device of the first tensor that is on it, or else the one that is named.
c10::Device DeviceOfCall(c10::ArrayRef<c10::IValue> arguments);
// Not if any of their memory has to stay current on the host. Throws for one on the wrong device.
bool MayGoToKernel(const gw_op& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device);
// Pickling and old checkpoints copy through a tensor that at::from_blob has made of a storage.
at::Tensor WithOwnStorage(const at::Tensor& tensor);

// Replaces the arguments on the stack with the results.
void RunOnHost(const c10::OperatorHandle& op, const Interception::Op& known, c10::Device device,
               c10::Stack& stack);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_FALLBACK_H_
