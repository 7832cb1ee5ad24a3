// A snapshot of a runtime's ledger: every fallback, copy and host wait, and what to port next.
#ifndef GANGWAY_REPORT_H_
#define GANGWAY_REPORT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gangway {

// Why bytes were copied instead of shared.
enum class CopyReason : uint8_t {
  kMisaligned,       // the destination needs more alignment
  kStrided,          // the destination needs a compact layout
  kNegativeStrides,  // the destination takes strides, but not negative ones
  kReadOnly,         // the destination would not honour read-only memory
  kMemoryKind,       // the destination cannot adopt this kind of memory
  kLazy,             // the memory does not hold the values, as with a lazy conjugate
  kOtherDevice,      // the destination is on another device
  kHostResident,     // labelled as on the GPU, but the legacy runtime kept it on the host
  kNoDeviceKernel,   // the op had to run on the host
  kStrings,          // no two runtimes store strings alike
  kFormat,           // the conversion is registered as a copy
  kRequested,        // CopyPolicy::kAlways
  kStillHeld,        // an op wrote bytes that an immutable runtime still holds
  kWriteBack,        // an op wrote a copy of its argument
  kAssign,           // a variable could not adopt the value's buffer
  kWritable,         // an immutable runtime would have kept memory that the caller can write
  kCopyOnWrite,      // a framework wrote, or asked to write, read-only memory that it was lent
  kCast,             // an array had to take another dtype
  kPacked,           // tensors in a list had to become one
};

// "misaligned", "host-resident".
std::string_view Name(CopyReason reason);

struct Report {
  struct Op {
    std::string name;
    uint64_t calls = 0;
    uint64_t fallback_calls = 0;
    // Of the fallback calls: those that a native kernel declined (the rest had none), and those
    // that ran on the host because the plugin had no kernel for the device.
    uint64_t declined_calls = 0;
    uint64_t host_placed_calls = 0;
    // Host time, with conversions. For a GPU op that is the time to queue it. Past a hundred calls,
    // that of small ops is estimated from a sample.
    uint64_t native_ns = 0;
    uint64_t fallback_ns = 0;
    uint64_t bytes_shared = 0;
    uint64_t bytes_copied = 0;
    uint64_t host_syncs = 0;
  };
  struct Conversion {
    std::string name;
    std::string from;
    std::string to;
    uint64_t calls = 0;
    uint64_t ns = 0;  // host time; past a hundred shares, estimated from a sample
    uint64_t bytes_shared = 0;
    uint64_t bytes_copied = 0;
    uint64_t host_syncs = 0;
  };
  struct Copy {
    std::string from;
    std::string to;
    CopyReason reason;
    uint64_t count = 0;
    uint64_t bytes = 0;
  };

  // Calls, not distinct ops.
  uint64_t native_ops = 0;
  uint64_t fallback_ops = 0;
  uint64_t bytes_shared = 0;
  uint64_t bytes_copied = 0;
  // Points at which the host depends on device work that Gangway has not already seen finish.
  uint64_t host_syncs = 0;

  std::vector<Op> ops;  // most worth porting first: by time spent in fallback
  std::vector<Conversion> conversions;
  std::vector<Copy> copies;  // most bytes first

  std::string ToTable() const;
  // One object, with the field names above as its keys.
  std::string ToJson() const;
};

}  // namespace gangway

#endif  // GANGWAY_REPORT_H_
