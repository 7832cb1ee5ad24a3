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
  kDeclined,         // a sharing conversion would not take the tensor
  kInto,             // a result could not be made where the caller wanted it
};

// "misaligned", "host-resident".
std::string_view Name(CopyReason reason);

struct Report {
  // Calls of one op that are alike in their dtypes, shapes, layouts and attributes.
  struct Signature {
    std::string signature;  // "self=float32[2,3] strides [1,2], dim=0", with no defaults
    uint64_t count = 0;
    uint64_t fallback_count = 0;
  };
  struct Decline {
    std::string reason;
    uint64_t count = 0;
  };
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
    // The same times, as if each call had been as quick as the quickest of its signature. So
    // neither a first call nor a busy machine counts.
    uint64_t steady_native_ns = 0;
    uint64_t steady_fallback_ns = 0;
    double time_share = 0;  // of all ops' steady time, from 0 to 1
    // Of the native calls: those that were compared with the legacy op, and those that differed.
    uint64_t verified_calls = 0;
    uint64_t mismatched_calls = 0;
    // The commonest first. Past a few dozen, only the commonest are kept, and their counts may be
    // low.
    std::vector<Signature> signatures;
    std::vector<Decline> declines;
  };
  // The worst of the calls with one signature in which a kernel differed in one way.
  struct Mismatch {
    std::string ToString() const;

    std::string op;
    std::string signature;
    std::string kind;     // "values", "dtype", "shape", "aliasing", "writes", "results" or "error"
    std::string message;  // says where, and how
    // For values and writes: the worst element's index, both its values, and their distance. If
    // only one is NaN or infinite, that is the largest double.
    std::vector<int64_t> element;
    double expected = 0;
    double actual = 0;
    double error = 0;
    uint64_t count = 1;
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

  std::vector<Op> ops;  // most worth porting first: by steady time in fallback
  std::vector<Conversion> conversions;
  std::vector<Copy> copies;          // most bytes first
  std::vector<Mismatch> mismatches;  // in the order that they came, and at most 16 for each op

  std::string ToTable() const;
  // One object, with the field names above as its keys.
  std::string ToJson() const;
};

}  // namespace gangway

#endif  // GANGWAY_REPORT_H_
