// The CUDA driver, loaded at run time: its devices, streams and memory. Everything uses each
// device's primary context, and leaves the calling thread's current context as it was.
#ifndef GANGWAY_GPU_H_
#define GANGWAY_GPU_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "gangway/buffer.h"
#include "gangway/stream.h"

namespace gangway {

struct GpuOptions {
  // "real", "simulated", or the path of a driver library. If empty, GANGWAY_CUDA_DRIVER decides,
  // and without that it is "real". The simulator is never a silent stand-in.
  std::string driver;
  // The most pinned memory that transfers of pageable memory use.
  size_t staging_bytes = size_t{32} << 20;
  // How much freed memory each device's allocator keeps for reuse, besides what is live.
  size_t retained_bytes = size_t{1} << 30;
  // Hears of a failed driver call that has no caller to fail, such as a free. It may be called on
  // any thread, and must not call Gangway. By default the error goes to stderr.
  std::function<void(const absl::Status&)> on_background_error;
  // Releasing memory that a consumer has returned invalidates any capture of a graph on its device.
  // If set, this is asked first by Reclaim, by a runtime's end and by Gangway's own thread. After
  // answering false, call Gpu::ReleaseReturned when that is safe.
  std::function<bool()> may_release_returned;
};

// Thread-safe. What it makes keeps the driver open, and may outlive it.
class Gpu : public RefCounted {
 public:
  // Gives kUnavailable if there is no driver or no device, and another error if there is a GPU that
  // cannot be used.
  static absl::StatusOr<Ref<Gpu>> Open(const GpuOptions& options = {});

  // What was opened, as GpuOptions::driver would name it.
  virtual const std::string& driver() const = 0;
  virtual int num_devices() const = 0;
  virtual absl::StatusOr<std::string> DeviceName(Device device) = 0;

  // A stream that does not synchronise with the default one.
  virtual absl::StatusOr<Ref<Stream>> CreateStream(Device device) = 0;
  // Uses your CUstream, which must belong to the device's primary context. Buffers refer to the
  // streams that used them, as do the last few freed ones until Reclaim or the end of the last
  // runtime. So it must stay valid until `owner` is dropped. Work on it is refused while it is
  // being captured into a graph.
  virtual absl::StatusOr<Ref<Stream>> AdoptStream(Device device, void* stream,
                                                  std::shared_ptr<void> owner = nullptr) = 0;

  // Stream-ordered: freeing makes neither the host nor another stream wait.
  virtual absl::StatusOr<Ref<Allocator>> DeviceAllocator(Device device) = 0;
  virtual absl::StatusOr<Ref<Allocator>> ManagedAllocator(Device device) = 0;
  virtual absl::StatusOr<Ref<Allocator>> PinnedAllocator() = 0;

  // Asks the driver where `size` bytes at `data` are. Fails if they are not all in one allocation
  // that the driver knows.
  virtual absl::StatusOr<MemoryInfo> Locate(const void* data, size_t size) = 0;

  // Buffer::Adopt for device, managed or pinned memory. If the work that fills it is still queued,
  // tell the buffer with RecordUse.
  template <typename Owner>
  absl::StatusOr<Ref<Buffer>> Adopt(void* data, size_t size, Owner owner,
                                    Access access = Access::kWrite) {
    absl::StatusOr<MemoryInfo> info = Locate(data, size);
    if (!info.ok()) return info.status();
    info->read_only = access == Access::kRead;
    return Buffer::Adopt(data, size, std::move(owner), *info);
  }

  // Blocks until every buffer that has already lost its last reference has been given back.
  virtual void Reclaim() = 0;
  // Releases what consumers have returned, once the work now on its device has finished. It blocks
  // only on a driver older than CUDA 12.5.
  virtual void ReleaseReturned() = 0;
};

}  // namespace gangway

#endif  // GANGWAY_GPU_H_
