// What a caller can ask of one conversion or op, and what its function is given to do the job.
#ifndef GANGWAY_CONTEXT_H_
#define GANGWAY_CONTEXT_H_

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "gangway/allocator.h"
#include "gangway/dense_tensor.h"
#include "gangway/stream.h"

namespace gangway {

namespace internal {
struct Environment;
struct ConversionCounters;
struct OpCounters;
}  // namespace internal

enum class CopyPolicy : uint8_t {
  kNever,     // share, or fail and say why
  kIfNeeded,  // share if possible
  kAlways,    // the result has memory of its own; for an op's arguments, the same as kIfNeeded
};

struct CallOptions {
  // Where the result goes, or the op runs. By default a conversion goes wherever is cheapest, and
  // an op runs on the device of its first argument that is on one, or else on the host.
  std::optional<Device> device;
  // By default kIfNeeded, or kNever in a runtime that forbids copies.
  std::optional<CopyPolicy> copy;
  // Each replaces the runtime's own, on its device. Results of a legacy op come from the legacy
  // runtime's allocator.
  Ref<Stream> stream;
  Ref<Allocator> allocator;
  // For a front end that intercepts a framework's ops: the tensor is an argument or a result of one
  // call that its user made, and `stream` is their current one. The framework's own rules then
  // hold, and Gangway orders nothing and keeps nothing alive for that user's sake.
  bool intercepted = false;
  // For a front end whose user goes straight on to write the memory that they share with Gangway,
  // as Python's does. An immutable runtime keeps none of it, unless `copy` is kNever, and an export
  // is fit for any consumer. On a GPU, that user's work and the call's wait for each other.
  bool eager = false;
};

// What a native kernel returns, before it has written anything, to let the call fall back. A kShare
// conversion returns it to let another route be taken. The report counts each reason, so leave
// sizes and values out of it.
absl::Status Decline(std::string_view reason = {});

// The reason that was given to Decline, or nothing for any other status.
std::optional<std::string_view> ReasonForDeclining(const absl::Status& status);

// Given to conversion functions and native kernels. An async one may copy it, and use the copy
// until it has set its result.
class ConversionContext {
 public:
  // Where the result must be.
  Device device() const { return device_; }

  // The stream for work on a device.
  absl::StatusOr<Ref<Stream>> stream(Device device) const;
  absl::StatusOr<Ref<Stream>> stream() const { return stream(device_); }

  // A compact, uninitialised tensor on `device`. If a device is out of memory, this waits for the
  // memory that is on its way back, and tries again.
  absl::StatusOr<DenseTensor> Allocate(DType dtype, Dims shape, Device device) const;
  absl::StatusOr<DenseTensor> Allocate(DType dtype, Dims shape) const {
    return Allocate(dtype, shape, device_);
  }

  // Call it before making the host depend on a device. It counts that, or fails if it is forbidden.
  absl::Status RecordHostSync() const;
  // Blocks until the host may access `buffer`. Counts a host sync if a device is using it.
  absl::Status WaitOnHost(const Buffer& buffer, Access access) const;

  // For the library's own use.
  ConversionContext(const internal::Environment& environment, const CallOptions& options,
                    Device device, internal::ConversionCounters& counters, internal::OpCounters* op,
                    bool awaited = false)
      : environment_(&environment),
        stream_(options.stream),
        allocator_(options.allocator),
        device_(device),
        awaited_(awaited),
        counters_(&counters),
        op_(op) {}
  absl::Status CheckHostSyncAllowed(internal::Trusted key) const;
  // Whether this thread will block for the result anyway.
  bool awaited(internal::Trusted /*key*/) const { return awaited_; }
  internal::OpCounters* op(internal::Trusted /*key*/) const { return op_; }
  // Calls `allocate` again, if it finds a device of this runtime out of memory: see Allocate.
  absl::Status WithRoom(internal::Trusted key, Device device,
                        absl::FunctionRef<absl::Status()> allocate) const;

 private:
  absl::StatusOr<DenseTensor> AllocateOn(Device device, DType dtype, Dims shape,
                                         Ref<Allocator> allocator) const;
  absl::Status WaitForDevices(const Buffer& buffer, Access access) const;

  const internal::Environment* environment_;
  Ref<Stream> stream_;
  Ref<Allocator> allocator_;
  Device device_;
  bool awaited_;
  internal::ConversionCounters* counters_;
  internal::OpCounters* op_;
};

}  // namespace gangway

#endif  // GANGWAY_CONTEXT_H_
