// The device's storages. Each has a block, whose address is where the host finds the bytes: in the
// device's own memory if that is shared, and else in their mirror.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_MEMORY_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_MEMORY_H_

#include <c10/core/Storage.h>

#include <atomic>

#include "gangway/intercept_abi.h"

namespace gangway::pytorch {

class Block final : public c10::intrusive_ptr_target {
 public:
  // Takes `memory`.
  Block(gw_device_memory* memory, void* address, c10::DeviceIndex index);
  // Of a host storage that nothing else has. `blank` says that its bytes are of no value.
  Block(c10::Storage host, c10::DeviceIndex index, bool blank);
  ~Block() override;

  // A storage that someone has made of a pointer has none, and `Of` throws for it.
  static bool IsIn(const c10::Storage& storage);
  static Block& Of(const c10::Storage& storage);
  // For such a storage: a proper one of the same memory, if some block starts there. It is slow.
  static c10::Storage FindByAddress(const c10::Storage& storage);

  // Gangway's buffer. Bytes that have only ever been on the host get one only now.
  gw_device_memory* Memory();
  bool has_memory() const { return memory_.load(std::memory_order_acquire) != nullptr; }
  // See gw_framework_device::to_host.
  void ToHost(bool writes, const gw_intercepted_op* op);

  // How many host views are still in use after their op. The host's side must then stay current.
  std::atomic<int> holds = 0;
  static inline constinit std::atomic<int> all_holds = 0;

 private:
  void Enlist();

  const c10::Storage host_;
  void* const address_;
  const c10::DeviceIndex index_;
  bool blank_ = false;
  std::atomic<gw_device_memory*> memory_ = nullptr;
  Block* older_ = nullptr;  // in the list of all
  Block* newer_ = nullptr;
};

// While one lives, what PyTorch's CPU kernels allocate on this thread is in the device's memory, if
// the host can address that.
class AllocateFor {
 public:
  explicit AllocateFor(c10::DeviceIndex index) : outer_(std::exchange(target, index)) {}
  AllocateFor(const AllocateFor&) = delete;
  AllocateFor& operator=(const AllocateFor&) = delete;
  ~AllocateFor() { target = outer_; }

  static inline thread_local constinit c10::DeviceIndex target = -1;

 private:
  const c10::DeviceIndex outer_;
};

// The bytes of a host storage that nothing else has, as the device's.
c10::DataPtr MoveToDevice(c10::Storage host, c10::DeviceIndex index, bool blank = false);
c10::Storage DeviceStorage(c10::DataPtr data, size_t size);
// Uninitialised.
c10::Storage DeviceStorage(size_t size, c10::DeviceIndex index);

// The device's copies take any host memory, but PyTorch checks that what it has pinned is.
c10::Allocator& PinnedMemory();
bool IsPinned(const void* data);

void RegisterMemory();

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_DEVICE_MEMORY_H_
