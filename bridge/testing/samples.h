// The tensors that conversions and plugins are checked on.
#ifndef GANGWAY_BRIDGE_TESTING_SAMPLES_H_
#define GANGWAY_BRIDGE_TESTING_SAMPLES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gangway/dense_tensor.h"
#include "host_runtime/internal/base/status.h"

namespace gangway::testing {

using internal::Annotate;
using internal::FailedPrecondition;
using internal::InvalidArgument;

// How a tensor's elements lie in memory.
enum class Arrangement : uint8_t {
  kCompact,
  kTransposed,
  kWithGaps,
  kReversed,
  kBroadcast,
  kOffset,
  kMisaligned,
  kReadOnly,
  kOneElementIn,
  kIdleStrides,  // compact, with any strides where they mean nothing
};
// Those that a check says it has missed, if it has.
inline constexpr Arrangement kOddArrangements[] = {
    Arrangement::kTransposed, Arrangement::kWithGaps, Arrangement::kReversed,
    Arrangement::kBroadcast,  Arrangement::kOffset,   Arrangement::kMisaligned,
    Arrangement::kReadOnly};
// Those that a conversion gets wrong if it ignores strides.
inline constexpr absl::Span<const Arrangement> kStridedArrangements(kOddArrangements, 4);

// "with gaps".
std::string_view Describe(Arrangement arrangement);

// Of rank 0 to 6, with empty ones among them. The first has every strided arrangement.
std::vector<std::vector<int64_t>> SampleShapes();

struct Sample {
  // Where its elements lie in an allocation that is aligned to 64 bytes.
  struct Placement {
    Layout layout;
    int64_t lowest_byte;
    int64_t byte_offset;
    // There is room for a compact tensor after the first element, so ignoring strides is no crash.
    int64_t allocation_size;
  };

  // Those besides kCompact that the dtype and the shape allow.
  std::vector<Arrangement> OddArrangements() const;
  // "float32[3,5] on cpu:0, transposed".
  std::string Describe() const;
  absl::StatusOr<Placement> Place() const;

  DType dtype;
  std::vector<int64_t> shape;
  Device device;
  Arrangement arrangement = Arrangement::kCompact;
  unsigned seed = 0;
};

// Random elements, a quarter of them zero. Floating-point ones lie between -2 and 2.
void FillElements(DType dtype, unsigned seed, absl::Span<uint8_t> bytes);

// Names the first element that differs by more than `tolerance`, if one does.
absl::Status CompareElements(const DenseHostTensor& actual, const DenseHostTensor& expected,
                             double tolerance = 0);

}  // namespace gangway::testing

#endif  // GANGWAY_BRIDGE_TESTING_SAMPLES_H_
