// A kind of device of your own, and dense tensors on it. docs/devices.md shows one.
#ifndef GANGWAY_DEVICE_KIND_H_
#define GANGWAY_DEVICE_KIND_H_

#include <functional>
#include <optional>
#include <string>

#include "gangway/dense_tensor.h"

namespace gangway {

// What Runtime::AddDevice takes. Memory is known by a handle, which is any pointer but null, and an
// offset in bytes. No size is 0.
//
// Each function may be called from any thread, concurrently, for as long as any tensor is on the
// device. What one throws counts as its error.
struct DeviceKind {
  // For a device whose kernels return before their work is done. Each device has one stream, which
  // runs work in the order that it was queued.
  struct Queue {
    // What Stream::native gives. May be empty.
    std::function<void*(int ordinal)> stream;
    // An event, which is done once all that has been queued so far is.
    std::function<absl::StatusOr<void*>(int ordinal)> record;
    // Whether `wait` would return at once.
    std::function<bool(void* event)> is_done;
    // These two block until the event is done, or until the stream is idle. They fail if any of
    // that work has, and the device then stays failed.
    std::function<absl::Status(void* event)> wait;
    std::function<absl::Status(int ordinal)> finish;
    // The event need not be done.
    std::function<void(void* event)> release;
  };

  std::string name;  // of lower-case letters, digits and underscores: "npu"
  int count = 1;

  // kResourceExhausted has Gangway wait for the memory that is on its way back, and try again.
  std::function<absl::StatusOr<void*>(int ordinal, size_t size)> allocate;
  // Called once no work that Gangway knows of uses the memory.
  std::function<void(int ordinal, void* handle)> free;
  // These return when the bytes have arrived. Gangway has waited for the work that they conflict
  // with, so they need no place on the stream.
  std::function<absl::Status(int ordinal, void* handle, size_t offset, const void* from,
                             size_t size)>
      copy_in;
  std::function<absl::Status(int ordinal, void* handle, size_t offset, void* to, size_t size)>
      copy_out;

  // Set it if the host can read and write the memory whenever the device is not using it. Ops then
  // fall back on the same bytes. The address must be on a 64-byte boundary.
  std::function<void*(int ordinal, void* handle)> host_address;
  std::optional<Queue> queue;
};

// A dense tensor on a device of an added kind. A kernel finds it at `byte_offset()` in
// `buffer()->handle()`. Anywhere else, touch it only in work given to Stream::Submit.
class DenseDeviceTensor : public DenseTensor {
 public:
  static constexpr std::string_view kTypeName = "dense_device";

  static absl::StatusOr<DenseDeviceTensor> Create(Ref<Buffer> buffer, DType dtype, Layout layout,
                                                  size_t byte_offset = 0);
  // Fails for the host's memory, and for a GPU's.
  static absl::StatusOr<DenseDeviceTensor> From(DenseTensor tensor);

 private:
  explicit DenseDeviceTensor(DenseTensor tensor) : DenseTensor(std::move(tensor)) {}
};

}  // namespace gangway

#endif  // GANGWAY_DEVICE_KIND_H_
