// The tensors that the checks lend to a plugin, and the owners that show when it lets go of them.
#ifndef GANGWAY_TOOLS_GANGWAY_CHECK_SAMPLES_H_
#define GANGWAY_TOOLS_GANGWAY_CHECK_SAMPLES_H_

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "check/subject.h"

namespace gangway::cli {

using Floats = std::vector<float>;

// Counts the drops of the owners that it hands out, which it must outlive.
class Drops {
 public:
  gw_owner AbiOwner();
  std::shared_ptr<void> Owner();

  void ExpectNone(std::string_view while_what) const;
  // A plugin may drop an owner on another thread, so this waits a little for them.
  void ExpectAll() const;

 private:
  std::atomic<int> lent_ = 0;
  std::atomic<int> dropped_ = 0;
};

// Where a tensor's elements lie in an allocation that is aligned to 64 bytes.
struct Placement {
  std::string_view name;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t first_element = 0;
  size_t extra_bytes = 0;  // between the allocation's start and its element 0
  bool read_only = false;
};

// The elements that an allocation needs for every placement.
inline constexpr int64_t kRoom = 160;

// Those that a tensor of the dtype can have, within the plugin's highest rank.
std::vector<Placement> PlacementsOf(const Subject& subject, DType dtype);
// Gives `memory` that placement, in a buffer of its own that also holds `owner`.
DenseTensor Place(const Placement& placement, const DenseTensor& memory,
                  const std::shared_ptr<void>& owner = nullptr);
DenseHostTensor PlaceOnHost(const Placement& placement, const DenseTensor& memory);

// float32 0, 1, 2 and so on.
DenseHostTensor Counting(Dims shape);
// kRoom elements, of bytes that are valid in the dtype.
DenseHostTensor Noise(DType dtype);
// Six strings: empty, with a NUL, not UTF-8, and too long to be stored inline.
std::vector<std::string> AwkwardStrings();

void ExpectFloats(const DenseHostTensor& tensor, const Floats& expected, std::string_view what);
// The same dtype, shape and bits.
void ExpectSame(const DenseHostTensor& tensor, const DenseHostTensor& expected,
                std::string_view what);

}  // namespace gangway::cli

#endif  // GANGWAY_TOOLS_GANGWAY_CHECK_SAMPLES_H_
